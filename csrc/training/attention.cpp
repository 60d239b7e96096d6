// Attention over a tree of rows, forward and backward, in fp32. C ABI, loaded by ctypes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include <omp.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// Mirrored by `_Problem` in centrifuge/_training/ops/spans_cpu.py. A "column" is one (query, head of the group).
struct Problem {
  int64_t queries, keys, kv_heads, group, dim;  // dim is a multiple of 16
  int64_t splits, kept;                         // backward: private copies of dk and dv; the first keys, that get them
  float scale, softcap;                         // softcap 0: none
  const int32_t* bounds;                        // [2, queries]: first key, one past the last; [4, ...] if kept < keys
  const int32_t* ends;                          // [keys]: the first query that comes too late to see it
  const float *q, *dout;                        // [queries, kv_heads, group, dim]
  const float *k, *v;                           // [kv_heads, keys, dim]
  float *out, *dq;                              // as q
  float* lse;                                   // [queries, kv_heads, group]
  float *dk, *dv;                               // [splits, kv_heads, kept, dim], zeroed
};

namespace {

constexpr int kColumns = 64;  // one dim x kColumns operand stays in L1 while keys stream past
constexpr int kKeys = 48;
constexpr int kRows = 6;  // rows of the register tile

constexpr int64_t scratch_floats(int64_t dim) { return (5 * dim + 2 * kKeys) * kColumns; }

#define KERNELS "../training/attention_tiles.h"
#include "../shared/targets.h"

int64_t tile_count(const Problem& p) { return (p.queries * p.group + kColumns - 1) / kColumns; }

// Each thread keeps its own, so that a launch allocates nothing.
float* own_scratch(const Problem& p) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = scratch_floats(p.dim) / 16;
  if (lines.size() < needed) lines.resize(needed);
  return lines[0].floats;
}

}  // namespace

extern "C" {

// The widest instruction set that this CPU runs: 0 portable, 1 AVX2, 2 AVX-512.
int centrifuge_best_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 2;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
  return 0;
}

void centrifuge_attention_forward(const Problem* problem, int isa, int threads) {
  const Problem& p = *problem;
  const auto run = isa == 2 ? avx512::forward : isa == 1 ? avx2::forward : portable::forward;
  const int64_t tiles = tile_count(p);
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads) if (p.kv_heads * tiles > 4)
  for (int64_t task = 0; task < p.kv_heads * tiles; ++task) {
    [[maybe_unused]] FlushDenormals flush;
    run(p, task / tiles, task % tiles, own_scratch(p));
  }
}

// A task owns every `splits`-th tile of one KV head and its own dk and dv: no atomics, equal
// shares of the causal triangle, and the same sums on every run.
void centrifuge_attention_backward(const Problem* problem, int isa, int threads) {
  const Problem& p = *problem;
  const auto run = isa == 2 ? avx512::backward : isa == 1 ? avx2::backward : portable::backward;
  const int64_t tiles = tile_count(p);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < p.splits * p.kv_heads; ++task) {
    [[maybe_unused]] FlushDenormals flush;
    const int64_t offset = task * p.kept * p.dim;
    for (int64_t tile = task / p.kv_heads; tile < tiles; tile += p.splits)
      run(p, task % p.kv_heads, tile, p.dk + offset, p.dv + offset, own_scratch(p));
  }
}

}  // extern "C"
