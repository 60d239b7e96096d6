// What each thread of the decode kernel does. It compiles for the host too, where tests run it.
//
// A block of threads takes 16 rows of weights, and its warps take steps of 128 columns in turn. In a step, lane
// (g, t) = (lane / 4, lane % 4) reads 16 bytes of codes from each of rows g and g + 8: columns 32 t to 32 t + 31,
// which share a scale. They become the A operands of eight m16n8k16 products. The same lane holds B's part for row g
// of x, so it reads those very columns of x: the order of a sum is free, and nothing is repacked or shuffled.
// A byte of codes is looked up whole, as a pair of levels, in a table of which each lane has a copy in its own bank.
#include <cstdint>
#include <cstring>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "problem.h"

#define BOTH __host__ __device__ __forceinline__

constexpr int kRows = 16, kStep = 128, kMostCount = 16, kTableWords = 256 * 32;

template <typename To, typename From>
BOTH To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

BOTH float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

// Pair is __nv_bfloat162 or __half2.
template <typename Pair, int kWarps>
struct Thread {
  using Half = decltype(Pair::x);
  static constexpr int kThreads = 32 * kWarps;

  // Rows g and g + 8 of one step.
  struct Codes {
    uint4 words[2];
    uint16_t scales[2];
  };

  const Linear& p;
  const int64_t first_row;
  const int lane, g, t;

  BOTH Thread(const Linear& p, int64_t block, int lane)
      : p(p), first_row(block * kRows), lane(lane), g(lane / 4), t(lane % 4) {}

  // Word 32 b + lane of the table holds the levels of byte b.
  BOTH void fill(int thread, uint32_t* table) const {
#pragma unroll
    for (int i = thread; i < kTableWords / 4; i += kThreads) {
      const uint32_t pair = bits_as<uint32_t>(Pair(Half(p.w.levels[i / 8 % 16]), Half(p.w.levels[i / 128])));
      reinterpret_cast<uint4*>(table)[i] = {pair, pair, pair, pair};
    }
  }

  BOTH uint32_t weights(const uint32_t* table, uint32_t word, int byte, Pair scale) const {
    const uint32_t offset = ((byte ? word >> (8 * byte - 7) : word << 7) & 255 << 7) | 4 * lane;
    const uint32_t levels = *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(table) + offset);
    return bits_as<uint32_t>(__hmul2(bits_as<Pair>(levels), scale));
  }

  // A warp's share of the products. `ready()` waits for the table, and `multiply(sums, a, b0, b1)` is the warp's mma.
  // The next step's codes are on their way while this one's are decoded. x is padded to whole blocks, so `columns` is
  // a multiple of 32; past it, scales and x are zero. Rows past the last repeat it.
#pragma nv_exec_check_disable
  template <int kTiles, typename Ready, typename Multiply>
  BOTH void run(int warp, const uint32_t* table, float (*out)[kMostCount], Ready ready, Multiply multiply) const {
    const int columns = p.w.columns, shift = p.w.block == 32 ? 5 : p.w.block == 64 ? 6 : p.w.block == 128 ? 7 : 8;
    const uint8_t* code_rows[2];
    const uint16_t* scale_rows[2];
    const Half* x_rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = first_row + g + 8 * i < p.w.rows ? first_row + g + 8 * i : p.w.rows - 1;
      code_rows[i] = p.w.codes + row * (columns / 2), scale_rows[i] = p.w.scales + row * p.w.blocks;
      x_rows[i] = static_cast<const Half*>(p.x) + (g + 8 * i < p.count ? g + 8 * i : p.count - 1) * columns;
    }
    const auto load_codes = [&](uint32_t column) {
      Codes codes = {};
      if (column < columns) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          codes.words[i] = *reinterpret_cast<const uint4*>(code_rows[i] + column / 2);
          codes.scales[i] = scale_rows[i][column >> shift];
        }
      }
      return codes;
    };

    float sums[kTiles][4] = {};
    Codes next = load_codes(warp * kStep + 32 * t);
    ready();
    for (int start = warp * kStep; start < columns; start += kWarps * kStep) {
      const uint32_t column = start + 32 * t;
      const Codes codes = next;
      next = load_codes(column + kWarps * kStep);
      const Half upper = Half(from_bf16(codes.scales[0])), lower = Half(from_bf16(codes.scales[1]));
      const uint32_t words[2][4] = {{codes.words[0].x, codes.words[0].y, codes.words[0].z, codes.words[0].w},
                                    {codes.words[1].x, codes.words[1].y, codes.words[1].z, codes.words[1].w}};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint4 a[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          a[i] = {weights(table, words[0][word], 2 * i, Pair(upper, upper)),
                  weights(table, words[1][word], 2 * i, Pair(lower, lower)),
                  weights(table, words[0][word], 2 * i + 1, Pair(upper, upper)),
                  weights(table, words[1][word], 2 * i + 1, Pair(lower, lower))};
        }
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint4 x = column < columns ? reinterpret_cast<const uint4*>(x_rows[tile] + column)[word] : uint4{};
          multiply(sums[tile], a[0], x.x, x.y);
          multiply(sums[tile], a[1], x.z, x.w);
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
