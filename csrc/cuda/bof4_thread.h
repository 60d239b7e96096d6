// What each thread of the decode kernel does. It compiles for the host too, where tests run it.
//
// A block of threads takes 16 rows of weights, and its warps take steps of 128 columns in turn. In a step, lane
// (g, t) = (lane / 4, lane % 4) reads 16 bytes of codes from each of rows g and g + 8: columns 32 t to 32 t + 31,
// which share a scale. They become the A operands of eight m16n8k16 products. The same lane holds B's part for row g
// of x, so it reads those very columns of x: the order of a sum is free, and nothing is repacked or shuffled.
#include <cstdint>
#include <cstring>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../cpu/bof4_problem.h"

#define BOTH __host__ __device__ __forceinline__

constexpr int kRows = 16, kStep = 128, kWarps = 4, kThreads = 32 * kWarps, kMostCount = 16;

template <typename To, typename From>
BOTH To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

BOTH float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

// Byte i of the result is the byte of (high, low) that nibble i of the selector names. No nibble is above 7.
BOTH uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  uint32_t out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
  return out;
#else
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i) out |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 15) & 255) << 8 * i;
  return out;
#endif
}

// Pair is __nv_bfloat162 or __half2.
template <typename Pair>
struct Thread {
  using Half = decltype(Pair::x);

  // Rows g and g + 8 of one step.
  struct Codes {
    uint4 words[2];
    uint16_t scales[2];
  };

  const Linear& p;
  const int64_t first_row;
  const int g, t;
  uint32_t table[2][4] = {};  // the low and the high bytes of the 16 levels

  BOTH Thread(const Linear& p, int64_t block, int lane) : p(p), first_row(block * kRows), g(lane / 4), t(lane % 4) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t bits = bits_as<uint16_t>(Half(p.w.levels[i]));
      table[0][i / 4] |= (bits & 255) << i % 4 * 8, table[1][i / 4] |= bits >> 8 << i % 4 * 8;
    }
  }

  // x is padded to whole blocks, so `columns` is a multiple of 32. Past it, scales and x are zero.
  BOTH Codes load_codes(int step) const {
    Codes codes = {};
    const int column = step * kStep + 32 * t;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = first_row + g + 8 * i;
      if (row >= p.w.rows || column >= p.w.columns) continue;
      codes.words[i] = *reinterpret_cast<const uint4*>(p.w.codes + row * (p.w.columns / 2) + column / 2);
      codes.scales[i] = p.w.scales[row * p.w.blocks + static_cast<uint32_t>(column) / static_cast<uint32_t>(p.w.block)];
    }
    return codes;
  }

  // The B operands of two products, for word `word` of the step and rows [8 tile, 8 tile + 8) of x.
  BOTH uint4 load_x(int step, int word, int tile) const {
    const int column = step * kStep + 32 * t + 8 * word, m = g + 8 * tile;
    if (m >= p.count || column >= p.w.columns) return {};
    return *reinterpret_cast<const uint4*>(static_cast<const Half*>(p.x) + m * p.w.columns + column);
  }

  // The A operand of product `product`, from 0 to 7, of a step.
  BOTH uint4 weights(const Codes& codes, int product) const {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t words[] = {codes.words[i].x, codes.words[i].y, codes.words[i].z, codes.words[i].w};
      const uint32_t word = words[product / 2], shift = product % 2 * 16;
      const uint32_t within = (word & 0x77777777) >> shift, half = ((word >> 1 & 0x44444444) | 0x32103210) >> shift;
      uint32_t bytes[2];
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        bytes[b] = permute(permute(table[b][0], table[b][1], within), permute(table[b][2], table[b][3], within), half);
      }
      const Half scale = Half(from_bf16(codes.scales[i]));
      a[i] = bits_as<uint32_t>(__hmul2(bits_as<Pair>(permute(bytes[0], bytes[1], 0x5140)), Pair(scale, scale)));
      a[i + 2] = bits_as<uint32_t>(__hmul2(bits_as<Pair>(permute(bytes[0], bytes[1], 0x7362)), Pair(scale, scale)));
    }
    return {a[0], a[1], a[2], a[3]};
  }

  // A warp's share of the products. `multiply(sums, a, b0, b1)` is the warp's mma. The next step's codes are on
  // their way while this one's are decoded.
#pragma nv_exec_check_disable
  template <int kTiles, typename Multiply>
  BOTH void run(int warp, float (*out)[kMostCount], Multiply multiply) const {
    float sums[kTiles][4] = {};
    Codes next = load_codes(warp);
    for (int step = warp; step < (p.w.columns + kStep - 1) / kStep; step += kWarps) {
      const Codes codes = next;
      next = load_codes(step + kWarps);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint4 first = weights(codes, 2 * word), second = weights(codes, 2 * word + 1);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint4 x = load_x(step, word, tile);
          multiply(sums[tile], first, x.x, x.y);
          multiply(sums[tile], second, x.z, x.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) out[g + 8 * (i % 4 / 2)][8 * (i / 4) + 2 * t + i % 2] = sums[i / 4][i % 4];
  }

  // Adds up the warps' sums, the outliers and the bias. It stays within bounds whatever the indices hold.
  BOTH void finish(int thread, const float (*sums)[kRows][kMostCount]) const {
    const int64_t row = first_row + thread % kRows;
    if (row >= p.w.rows) return;
    const int64_t first = p.w.outlier_starts[row], next = p.w.outlier_starts[row + 1];
    for (int m = thread / kRows; m < p.count; m += kThreads / kRows) {
      float y = p.bias ? float(static_cast<const Half*>(p.bias)[row]) : 0;
      for (int warp = 0; warp < kWarps; ++warp) y += sums[warp][thread % kRows][m];
#pragma unroll 4
      for (int64_t i = first < 0 ? 0 : first; i < (next < p.w.outliers ? next : p.w.outliers); ++i) {
        const uint32_t column = p.w.outlier_columns[i];
        const float x = float(static_cast<const Half*>(p.x)[m * p.w.columns + (column < p.w.columns ? column : 0)]);
        y += from_bf16(p.w.outlier_values[i]) * x;
      }
      static_cast<Half*>(p.y)[m * p.w.rows + row] = Half(y);
    }
  }
};
