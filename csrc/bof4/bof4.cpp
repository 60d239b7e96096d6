// BOF4 weights: quantizing, dequantizing, and products with a few rows. C ABI, loaded by ctypes.
// centrifuge/_bof4/reference.py defines the results.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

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

}  // namespace

extern "C" {

// isa: as centrifuge_best_isa, or 3 for bf16 input where centrifuge_has_bf16. Returns 1 if memory ran out.
int centrifuge_bof4_linear(const Linear* problem, int isa, int threads) {
  Linear p = *problem;
  p.scratch = static_cast<float*>(std::aligned_alloc(64, 4 * (floats_of_x(p) + threads * floats_of_thread(p.w))));
  if (!p.scratch) return 1;
  const auto arrange = std::array{portable::arrange, avx2::arrange, avx512::arrange, avx512_bf16::arrange}[isa];
  const auto multiply = std::array{portable::multiply, avx2::multiply, avx512::multiply, avx512_bf16::multiply}[isa];
  const int64_t panels = (p.w.rows + kPanel - 1) / kPanel;
  if (p.count == 1) arrange(p, 0);  // which spares a barrier
#pragma omp parallel num_threads(threads) if (p.count * p.w.rows * p.w.columns > 1 << 14)
  {
    if (p.count > 1) {
#pragma omp for
      for (int64_t i = 0; i < p.count; ++i) arrange(p, i);
    }
    const int64_t thread = omp_get_thread_num(), team = omp_get_num_threads();
    float* own = p.scratch + floats_of_x(p) + thread * floats_of_thread(p.w);
    multiply(p, panels * thread / team * kPanel, std::min(panels * (thread + 1) / team * kPanel, p.w.rows), own);
  }
  std::free(p.scratch);
  return 0;
}

// out [last - first, columns] = those rows of the matrix.
void centrifuge_bof4_dequantize(const Matrix* w, int64_t first, int64_t last, void* out, int dtype, int isa, int threads) {
  const auto run = isa == 2 ? avx512::dequantize : isa ? avx2::dequantize : portable::dequantize;
  const int64_t bytes = w->columns * (dtype == kFloat32 ? 4 : 2);
#pragma omp parallel for num_threads(threads)
  for (int64_t row = first; row < last; ++row) run(*w, row, static_cast<char*>(out) + (row - first) * bytes, dtype);
}

void centrifuge_bof4_quantize(const Quantizing* p, int isa, int threads) {
  const auto run = isa == 2 ? avx512::quantize : isa ? avx2::quantize : portable::quantize;
  const int64_t blocks = p->rows * p->blocks, step = 256;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t first = 0; first < blocks; first += step) run(*p, first, std::min(first + step, blocks));
}

}  // extern "C"
