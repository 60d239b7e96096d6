// Reads rows of any dtype and stride, and multiplies them.
#include "../shared/words.h"

template <typename T, typename Convert>
TARGET inline void read_as(const char* source, int64_t step, int64_t n, float* __restrict row, Convert convert) {
  const T* x = reinterpret_cast<const T*>(source);
  if (step == 1) for (int64_t d = 0; d < n; ++d) row[d] = convert(x[d]);
  else for (int64_t d = 0; d < n; ++d) row[d] = convert(x[d * step]);
}

TARGET void read_row(const Prefill& p, const char* source, int64_t step, int64_t n, float* row) {
  if (p.dtype == kBfloat16) read_as<uint16_t>(source, step, n, row, [](uint16_t h) { return from_bf16(h); });
  else if (p.dtype == kFloat16) read_as<uint16_t>(source, step, n, row, [](uint16_t h) { return from_fp16(h); });
  else read_as<float>(source, step, n, row, [](float x) { return x; });
}

TARGET void write_row(const Prefill& p, const float* row, int64_t n, char* target, int64_t step) {
  uint16_t* halves = reinterpret_cast<uint16_t*>(target);
  if (p.dtype == kBfloat16) for (int64_t d = 0; d < n; ++d) halves[d * step] = to_bf16(row[d]);
  else if (p.dtype == kFloat16) for (int64_t d = 0; d < n; ++d) halves[d * step] = to_fp16(row[d]);
  else for (int64_t d = 0; d < n; ++d) reinterpret_cast<float*>(target)[d * step] = row[d];
}

// A row of q or k, as words.
TARGET inline void read_words(const Prefill& p, const char* source, int64_t step, float* row) {
  if (!kPairs) return read_row(p, source, step, p.dim, row);
  const uint16_t* x = reinterpret_cast<const uint16_t*>(source);
  Word* pairs = reinterpret_cast<Word*>(row);
  if (step == 1) std::memcpy(row, source, p.dim / 2 * 4);
  else for (int64_t d = 0; d < p.dim / 2; ++d) pairs[d] = x[2 * d * step] | uint32_t{x[(2 * d + 1) * step]} << 16;
  if (p.dim % 2) pairs[p.dim / 2] = x[(p.dim - 1) * step];
}

// Makes a row of words column `column` of [tile, depth, width].
TARGET inline void put_column(const float* row, int64_t depth, int64_t width, int64_t column, float* tiles) {
  Word* target = reinterpret_cast<Word*>(tiles) + column / width * depth * width + column % width;
  for (int64_t d = 0; d < depth; ++d) target[d * width] = reinterpret_cast<const Word*>(row)[d];
}

TARGET inline float dot(const float* a, const float* b, int64_t n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t d = 0; d < n; ++d) sum += a[d] * b[d];
  return sum;
}

// c[rows, V vectors] = c * decay + a[rows, depth] b[depth, V vectors]. With no decay, c is overwritten.
struct Product {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  float* c;
  int64_t c_row, rows, depth;
  float* decay;
};

template <int R, int V>
TARGET inline void product_rows(const Product& g, int64_t row) {
  const int64_t a_row = g.a_row, a_step = g.a_step, c_row = g.c_row;
  const Word* a = reinterpret_cast<const Word*>(g.a) + row * a_row;
  const Words* b = reinterpret_cast<const Words*>(g.b);
  float *c = g.c + row * c_row, *decay = g.decay;
  Vec sum[R][V] = {};
#pragma GCC unroll 2
  for (int64_t i = g.depth; i > 0; --i, a += a_step, b += V) {
#pragma GCC unroll 6
    for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < V; ++j) sum[r][j] = multiply_add(sum[r][j], a[r * a_row] + Words{}, b[j]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
    for (int j = 0; j < V; ++j) {
      float* target = c + r * c_row + j * kLanes;
      at(target) = decay ? at(target) * at(decay + j * kLanes) + sum[r][j] : sum[r][j];
    }
  }
}

// Six rows fill the registers. Two would wait on their own sums, so 6 + 2 is done as 4 + 4.
template <int V>
TARGET __attribute__((noinline)) void multiply(const Product& g) {
  int64_t row = 0;
  for (; row + 6 <= g.rows && row + 8 != g.rows; row += 6) product_rows<6, V>(g, row);
  for (; row + 4 <= g.rows; row += 4) product_rows<4, V>(g, row);
  for (; row < g.rows; ++row) product_rows<1, V>(g, row);
}
