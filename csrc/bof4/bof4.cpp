// BOF4 weights: quantizing, dequantizing, and products with a few rows. C ABI, loaded by ctypes.
// centrifuge/_bof4/reference.py defines the results.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <omp.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "problem.h"

// Mirrored by `_Quantizing` in centrifuge/_bof4/on_cpu.py.
struct Quantizing {
  int64_t rows, columns, blocks, block, dtype, keeps_sign, absolute, factor_count;
  float threshold, last_threshold, largest;  // last: of a row's last block
  const void* weight;                        // [rows, columns]
  const float *importance, *levels, *factors;
  uint8_t* codes;
  uint16_t* scales;
  uint8_t* outliers;  // [rows, columns], zero at the start
};

namespace {

constexpr int64_t kLargestBlock = 256, kLargestGroup = 128;
constexpr int64_t kPanel = 16;  // rows of weights that meet a stretch of x while it is in L1
constexpr int64_t kTile = 8;    // rows of x that share one decoding of the weights

#include "../shared/halves.h"

__attribute__((always_inline)) inline float read(const void* x, int64_t i, int64_t dtype) {
  if (dtype == kFloat32) return static_cast<const float*>(x)[i];
  const uint16_t half = static_cast<const uint16_t*>(x)[i];
  return dtype == kBfloat16 ? from_bf16(half) : from_fp16(half);
}

__attribute__((always_inline)) inline void write(void* x, int64_t i, int64_t dtype, float value) {
  if (dtype == kFloat32) static_cast<float*>(x)[i] = value;
  else static_cast<uint16_t*>(x)[i] = dtype == kBfloat16 ? to_bf16(value) : to_fp16(value);
}

__attribute__((always_inline)) inline void write_all(void* x, int64_t at, int64_t dtype, const float* values, int64_t n) {
  if (dtype == kFloat32) for (int64_t i = 0; i < n; ++i) write(x, at + i, kFloat32, values[i]);
  else if (dtype == kBfloat16) for (int64_t i = 0; i < n; ++i) write(x, at + i, kBfloat16, values[i]);
  else for (int64_t i = 0; i < n; ++i) write(x, at + i, kFloat16, values[i]);
}

// Calls use(column, value) for a row's outliers. It stays within bounds whatever the indices hold.
template <typename Use>
__attribute__((always_inline)) inline void for_outliers(const Matrix& w, int64_t row, Use use) {
  const int64_t end = std::min<int64_t>(w.outlier_starts[row + 1], w.outliers);
  for (int64_t i = std::max(w.outlier_starts[row], 0); i < end; ++i) {
    const int64_t column = static_cast<uint32_t>(w.outlier_columns[i]);
    if (column < w.columns) use(column, from_bf16(w.outlier_values[i]));
  }
}

// The scratch holds x in the kernel's order, and then for each thread a panel's scales and a copy of its codes.
int64_t whole(int64_t n) { return (n + kLargestGroup - 1) / kLargestGroup * kLargestGroup; }
int64_t floats_of_x(const Linear& p) { return p.count * whole(p.w.blocks * p.w.block); }
int64_t floats_of_scales(const Matrix& w) { return whole(kPanel * w.blocks + 32); }
int64_t floats_of_thread(const Matrix& w) { return floats_of_scales(w) + whole(kPanel * w.blocks * w.block / 8 + 16); }

#define KERNELS "../bof4/kernels.h"
#define WITH_BF16
#include "../shared/targets.h"

struct Way {
  void (*arrange)(const Linear&, int64_t);
  void (*multiply)(const Linear&, int64_t, int64_t, float*);
};

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma")))
#include "integers.h"
#undef TARGET
}  // namespace avx2
#endif

// As `on_cpu.way` numbers them.
constexpr Way kWays[] = {
    {portable::arrange, portable::multiply},
    {avx2::arrange, avx2::multiply},
    {avx512::arrange, avx512::multiply},
    {avx512_bf16::arrange, avx512_bf16::multiply},
#if defined(__x86_64__)
    {avx2::arrange_integers<16>, avx2::multiply_integers<16>},
    {avx2::arrange_integers<8>, avx2::multiply_integers<8>},
#endif
};

// Products with matrices of one shape. Threads share their panels evenly. Returns 1 if memory ran out.
int multiply_all(Linear* problems, int64_t count, const Way& way, int threads) {
  const Matrix& w = problems[0].w;
  int64_t floats = 0, inputs = 0;
  for (int64_t i = 0; i < count; ++i) floats += floats_of_x(problems[i]), inputs += problems[i].count;
  float* scratch = static_cast<float*>(std::aligned_alloc(64, 4 * (floats + threads * floats_of_thread(w))));
  if (!scratch) return 1;
  for (int64_t i = 0, used = 0; i < count; used += floats_of_x(problems[i++])) problems[i].scratch = scratch + used;
  const int64_t panels = (w.rows + kPanel - 1) / kPanel;
  if (inputs == 1) way.arrange(problems[0], 0);  // which spares a barrier
#pragma omp parallel num_threads(threads) if (inputs * w.rows * w.columns > 1 << 14)
  {
    const int64_t thread = omp_get_thread_num(), team = omp_get_num_threads();
    if (inputs > 1) {
      for (int64_t i = 0, turn = 0; i < count; ++i) {
        for (int64_t row = 0; row < problems[i].count; ++row) if (turn++ % team == thread) way.arrange(problems[i], row);
      }
#pragma omp barrier
    }
    const int64_t first = panels * thread / team * kPanel, last = std::min(panels * (thread + 1) / team * kPanel, w.rows);
    for (int64_t i = 0; i < count; ++i) way.multiply(problems[i], first, last, scratch + floats + thread * floats_of_thread(w));
  }
  std::free(scratch);
  return 0;
}

}  // namespace

extern "C" {

int centrifuge_bof4_linear(const Linear* problem, int way, int threads) {
  Linear p = *problem;
  return multiply_all(&p, 1, kWays[way], threads);
}

// The matrix is a stack of `experts`. Expert e takes the rows of x up to ends[e], and the rest of y is zero.
int centrifuge_bof4_grouped(const Linear* problem, const int32_t* ends, int experts, int way, int threads) {
  const int64_t rows = problem->w.rows / experts, size = problem->dtype == kFloat32 ? 4 : 2;
  std::vector<Linear> parts;
  int64_t start = 0;
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t end = std::clamp<int64_t>(ends[e], start, problem->count);
    if (end == start) continue;
    Linear& p = parts.emplace_back(*problem);
    p.w.rows = rows, p.count = end - start;
    p.w.codes += e * rows * p.w.blocks * (p.w.block / 2), p.w.scales += e * rows * p.w.blocks;
    p.w.outlier_starts += e * rows;
    if (p.w.column_scales) p.w.column_scales += e * p.w.columns;
    p.x = static_cast<const char*>(p.x) + start * p.w.columns * size;
    p.y = static_cast<char*>(p.y) + start * rows * size;
    start = end;
  }
  std::fill_n(static_cast<char*>(problem->y) + start * rows * size, (problem->count - start) * rows * size, 0);
  return parts.empty() ? 0 : multiply_all(parts.data(), parts.size(), kWays[way], threads);
}

// out [last - first, columns] = those rows of the matrix. Each `group` rows have column scales of their own.
void centrifuge_bof4_dequantize(const Matrix* w, int64_t first, int64_t last, int64_t group, void* out, int dtype,
                                int isa, int threads) {
  const auto run = isa == 2 ? avx512::dequantize : isa ? avx2::dequantize : portable::dequantize;
  const int64_t bytes = w->columns * (dtype == kFloat32 ? 4 : 2);
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> spare(w->column_scales ? w->columns : 0);
#pragma omp for
    for (int64_t row = first; row < last; ++row) {
      Matrix own = *w;
      if (own.column_scales) own.column_scales += row / group * own.columns;
      run(own, row, static_cast<char*>(out) + (row - first) * bytes, dtype, spare.data());
    }
  }
}

void centrifuge_bof4_quantize(const Quantizing* p, int isa, int threads) {
  const auto run = isa == 2 ? avx512::quantize : isa ? avx2::quantize : portable::quantize;
  const int64_t blocks = p->rows * p->blocks, step = 256;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t first = 0; first < blocks; first += step) run(*p, first, std::min(first + step, blocks));
}

}  // extern "C"
