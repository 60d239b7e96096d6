// What the CPU and CUDA kernels of BOF4 are given. Mirrored in centrifuge/_bof4/on_cpu.py.

#include "../shared/dtypes.h"

// `Packed`, and its sizes.
struct Matrix {
  int64_t rows, columns, blocks, block, outliers;
  const uint8_t* codes;
  const uint16_t* scales;
  const float* levels;
  const int32_t *outlier_starts, *outlier_columns;
  const uint16_t *outlier_values, *column_scales;  // the second may be null
};

// y [count, rows] = x [count, columns] W^T + bias. All three are contiguous, and of one dtype.
struct Linear {
  Matrix w;
  int64_t count, dtype;
  const void *x, *bias;  // bias may be null
  void* y;
  float* scratch;  // the CPU kernel's own
};
