// QuoKA attention: each chunk of queries picks its keys and attends to them. C ABI, loaded by ctypes.
// centrifuge/_quoka/reference.py defines the result.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include <omp.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A row of `Plan.chunks` in centrifuge/_quoka/planning.py, which also says where tokens lie.
struct Chunk {
  int32_t sequence, past, count, keep, shift;
};

// [outer, heads, rows, dim], with strides in elements.
struct Strided {
  char* data;
  int64_t outer, head, row, step;
};

// Mirrored by `_Prefill` in centrifuge/_quoka/on_cpu.py.
struct Prefill {
  int64_t chunks, kv_heads, group, dim, value_dim, dtype, page, table_width, longest;
  int64_t chunk, queries, sinks, window, paper;
  int64_t block, most_weight;  // as `Plan` has them
  float scale, softcap;  // softcap 0: none
  Strided q, k, v, out, index;  // the last is null but for decoding
  Strided k_means, v_means;     // [1, heads, centrifuge_quoka_blocks, dim]: each sequence's blocks in turn
  const Chunk* plan;
  const int32_t* table;
  const float* sink_logits;  // [heads], or null
  const int32_t* head_queries;  // [heads], or null for `queries` on each
  float* scratch;            // [threads, centrifuge_quoka_scratch], 64-byte aligned
};

namespace {

#include "../shared/dtypes.h"

constexpr int kKeys = 96;      // keys gathered at a time
constexpr int kColumns = 512;  // (query, head) pairs that share one gathering
constexpr int kTogether = 4;   // chunks that share one pass over the keys, to score them
constexpr int kProbes = 1024;  // of those chunks in all, unless one has more
constexpr int kSampledKeys = 128;
constexpr int kIndexed = 32;  // keys in a page of the index
constexpr int kDraws = 4096, kDrawStep = 2531;
constexpr float kTiny = 1e-12f;

constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// Of gathered rows. An odd number of cache lines, so that a column spreads over all the sets of L1.
constexpr int64_t pitch(int64_t dim) { return round_up(dim, 32) + 16; }

int64_t queries_of(const Prefill& p, int64_t head) { return p.head_queries ? p.head_queries[head] : p.queries; }

int64_t probes_per_chunk(const Prefill& p, int64_t kv_head) {
  int64_t total = 0;
  for (int64_t g = 0; g < (p.paper ? 1 : p.group); ++g) total += queries_of(p, kv_head * p.group + g);
  return total;
}

int64_t most_probes(const Prefill& p) {
  int64_t most = 0;
  for (int64_t head = 0; head < p.kv_heads; ++head) most = std::max(most, probes_per_chunk(p, head));
  return most;
}

// How many chunks may share a pass over the keys. With more than kProbes, their probes would not stay in L2.
int64_t most_together(const Prefill& p) {
  int64_t together = kTogether;
  while (together > 1 && together * most_probes(p) > kProbes) together /= 2;
  return together;
}

// One thread's memory.
struct Scratch {
  int64_t floats = 0;
  float *keys, *values, *row, *scores, *q_t, *out_t, *chunk, *probes, *probes_t, *offsets, *log_weights;
  int32_t *ranks, *chosen, *spare;

  Scratch(const Prefill& p, float* base) {
    const auto take = [&](int64_t n) {
      floats += round_up(n, 16);
      return base ? base + floats - round_up(n, 16) : nullptr;
    };
    const int64_t most = most_probes(p), wide = pitch(std::max(p.dim, p.value_dim));
    const int64_t columns = round_up(most_together(p) * most, 64);
    keys = take(kKeys * wide), values = take(kKeys * wide), row = take(2 * wide), scores = take(kKeys * 64);
    q_t = take(kColumns * wide), out_t = take(kColumns * wide), chunk = take(p.chunk * (p.dim + 2));
    probes = take(most * p.dim), probes_t = take(columns * wide), offsets = take(3 * columns);
    ranks = reinterpret_cast<int32_t*>(take(kTogether * p.longest));
    chosen = reinterpret_cast<int32_t*>(take(p.longest)), spare = reinterpret_cast<int32_t*>(take(p.longest));
    log_weights = take(p.longest + (p.block ? p.longest / p.block : 0));
  }
};

// What a chunk attends to, in this order: means of blocks, the keys that it kept, and its own.
struct Seen {
  const int32_t* chosen = nullptr;     // null where all keys are kept
  const float* log_weights = nullptr;  // of the means and the kept keys, or null if each stands for one key
  int64_t means = 0, first_mean = 0;   // how many, and their first row in k_means and v_means
};

// The whole blocks whose means a chunk sees.
int64_t blocks_of(const Prefill& p, const Chunk& chunk) { return p.block && chunk.keep < chunk.past ? chunk.past / p.block : 0; }

// Where each sequence's rows of k_means and v_means begin, and where the last one's end.
std::vector<int64_t> first_means(const Prefill& p) {
  std::vector<int64_t> firsts(1);
  for (int64_t i = 0; i < p.chunks; ++i) {
    const size_t next = p.plan[i].sequence + 1;
    if (next >= firsts.size()) firsts.resize(next + 1);
    firsts[next] = std::max(firsts[next], blocks_of(p, p.plan[i]));
  }
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  return firsts;
}

// As `draws` in the reference, before their limit. A key's is entry (position - past) mod kDraws.
const float* all_draws() {
  static const auto table = [] {
    std::array<float, kDraws> draws;
    for (int i = 0; i < kDraws; ++i) draws[i] = -std::log((i * kDrawStep % kDraws + 0.5f) / kDraws);
    return draws;
  }();
  return table.data();
}

char* address(const Prefill& p, const Strided& x, int64_t outer, int64_t head, int64_t row) {
  return x.data + (outer * x.outer + head * x.head + row * x.row) * (p.dtype == kFloat32 ? 4 : 2);
}

char* key_at(const Prefill& p, const Strided& x, int64_t sequence, int64_t head, int64_t position) {
  if (!p.table) return address(p, x, sequence, head, position);
  const int32_t* table = p.table + sequence * p.table_width;
  if (!p.page) return address(p, x, sequence, head, table[position]);
  return address(p, x, table[position / p.page], head, position % p.page);
}

char* query_at(const Prefill& p, const Strided& x, const Chunk& chunk, int64_t head, int64_t index) {
  int64_t position = chunk.past + index;
  if (p.table && !p.page) position = p.table[chunk.sequence * p.table_width + position];
  return address(p, x, p.page ? 0 : chunk.sequence, head, position + chunk.shift);
}

uint32_t* index_at(const Prefill& p, int64_t sequence, int64_t head, int64_t page) {
  const int64_t outer = p.page ? p.table[sequence * p.table_width + page * kIndexed / p.page] : sequence;
  const int64_t row = p.page ? page % (p.page / kIndexed) : page;
  return reinterpret_cast<uint32_t*>(p.index.data) + outer * p.index.outer + head * p.index.head + row * p.index.row;
}

void prefetch_row(const Prefill& p, const Strided& x, int64_t dim, int64_t sequence, int64_t head, int64_t position) {
  const char* row = key_at(p, x, sequence, head, position);
  for (int64_t line = 0; line < dim * (p.dtype == kFloat32 ? 4 : 2); line += 64) __builtin_prefetch(row + line);
  asm volatile("");  // or GCC finds that the function does nothing, and drops its calls
}

#include "../shared/halves.h"

#define KERNELS "../quoka/kernels.h"
#define WITH_BF16
#include "../shared/targets.h"

// Chunks [first, first + count) of the plan, for one KV head.
struct Task {
  int64_t first, count, head;
};

// Exact chunks come first, as a dense tail is the longest task. The rest go head by head, so that
// threads find each other's keys in the cache, and from the longest down.
std::vector<Task> tasks_of(const Prefill& p, int threads) {
  std::vector<Task> tasks;
  const auto selects = [&](int64_t i) { return p.plan[i].keep < p.plan[i].past; };
  int64_t selecting = 0, together = most_together(p);
  for (int64_t i = p.chunks - 1; i >= 0; --i) {
    selecting += selects(i);
    for (int64_t head = 0; head < p.kv_heads && p.plan[i].count && !selects(i); ++head) tasks.push_back({i, 1, head});
  }
  while (together > 1 && selecting * p.kv_heads < 4 * together * threads) together /= 2;
  for (int64_t head = 0; head < p.kv_heads; ++head) {
    for (int64_t last = p.chunks - 1; last >= 0; --last) {
      if (!selects(last)) continue;
      int64_t first = last;
      while (first && last - first + 1 < together && selects(first - 1) &&
             p.plan[first - 1].sequence == p.plan[last].sequence)
        --first;
      tasks.push_back({first, last - first + 1, head});
      last = first;
    }
  }
  return tasks;
}

}  // namespace

extern "C" {

int centrifuge_has_bf16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#else
  return 0;
#endif
}

int64_t centrifuge_quoka_scratch(const Prefill* p) { return Scratch(*p, nullptr).floats; }

int64_t centrifuge_quoka_blocks(const Prefill* p) { return first_means(*p).back(); }

// Indexes pages [spans[2 i], spans[2 i + 1]) of each of p.chunks sequences.
void centrifuge_quoka_index(const Prefill* problem, const int32_t* spans, int isa, int threads) {
  const Prefill& p = *problem;
  const auto run = isa == 2 ? avx512::index_page : isa == 1 ? avx2::index_page : portable::index_page;
  for (int64_t i = 0; i < p.chunks; ++i) {
    const int64_t pages = spans[2 * i + 1] - spans[2 * i];
    if (pages <= 0) continue;
#pragma omp parallel num_threads(threads) if (pages > 1)
    {
      std::vector<float> keys(kIndexed * round_up(p.dim, 16));
#pragma omp for
      for (int64_t j = 0; j < pages * p.kv_heads; ++j) run(p, i, j / pages, spans[2 * i] + j % pages, keys.data());
    }
  }
}

// isa: as centrifuge_best_isa, or 3 for bf16 input where centrifuge_has_bf16.
void centrifuge_quoka_attention(const Prefill* problem, int isa, int threads) {
  const Prefill& p = *problem;
  const auto run = isa == 3 ? avx512_bf16::run : isa == 2 ? avx512::run : isa == 1 ? avx2::run : portable::run;
  const auto average = isa >= 2 ? avx512::average_block : isa == 1 ? avx2::average_block : portable::average_block;
  const std::vector<Task> tasks = tasks_of(p, threads);
  const std::vector<int64_t> firsts = first_means(p);
  const int64_t floats = centrifuge_quoka_scratch(problem), means = firsts.back();
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] FlushDenormals flush;
    const Scratch scratch(p, p.scratch + omp_get_thread_num() * floats);
    if (means) {
#pragma omp for
      for (int64_t i = 0; i < means * p.kv_heads; ++i) {
        const int64_t row = i / p.kv_heads;
        const int64_t sequence = std::upper_bound(firsts.begin(), firsts.end(), row) - firsts.begin() - 1;
        average(p, sequence, i % p.kv_heads, row - firsts[sequence], row, scratch);
      }
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t i = 0; i < tasks.size(); ++i) {
      const Chunk* chunks = p.plan + tasks[i].first;
      run(p, chunks, tasks[i].count, tasks[i].head, firsts[chunks->sequence], scratch);
    }
  }
}

}  // extern "C"
