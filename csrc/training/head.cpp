// Cross-entropy on a tile of logits, one row at a time, in fp32. The contract is in
// centrifuge/_training/ops/logits_reference.py.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// Mirrored by `_Tile` in centrifuge/_training/ops/logits_cpu.py.
struct LogitTile {
  int64_t rows, columns, is_bf16;
  float scale, cap;           // cap 0: none
  void* z;                    // [rows, columns], fp32 or bf16
  const int64_t* targets;     // [rows]: a column, or anything else for none
  const float *lse, *weight;  // [rows], for the gradient
  float* statistics;          // [3, rows]
};

namespace {

#define KERNELS "../training/head_rows.h"
#include "../shared/targets.h"

using RowKernel = void (*)(const LogitTile&, int64_t);

void for_each_row(const LogitTile& tile, RowKernel run, int threads) {
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] FlushDenormals flush;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < tile.rows; ++row) run(tile, row);
  }
}

}  // namespace

#define PICK(kernel, T) (isa == 2 ? avx512::kernel<T> : isa == 1 ? avx2::kernel<T> : portable::kernel<T>)

extern "C" {

void centrifuge_logits_statistics(const LogitTile* tile, int isa, int threads) {
  for_each_row(*tile, tile->is_bf16 ? PICK(statistics, uint16_t) : PICK(statistics, float), threads);
}

void centrifuge_logits_gradient(const LogitTile* tile, int isa, int threads) {
  for_each_row(*tile, tile->is_bf16 ? PICK(gradient, uint16_t) : PICK(gradient, float), threads);
}

}  // extern "C"
