// Runs the CUDA decode kernel's threads one after another, with mma.m16n8k16 written out from PTX's fragment layouts.
#include <vector>

#include "decode_thread.h"

struct Operands {
  uint32_t a[4], b[2];
};

template <typename Pair>
float element(uint32_t word, int k) {
  const Pair pair = bits_as<Pair>(word);
  return float(k % 2 ? pair.y : pair.x);
}

// A warp runs twice: to note each lane's operands, and then to use them.
template <typename Pair, int kWarps, int kTiles>
void run_warp(const Linear& p, int64_t block, int warp, const uint32_t* table, float (*out)[kMostCount]) {
  std::vector<Operands> noted[32];
  for (int lane = 0; lane < 32; ++lane) {
    Thread<Pair, kWarps>(p, block, lane).template run<kTiles>(warp, table, out, [] {}, [&](float*, uint4 a, uint32_t b0, uint32_t b1) {
      noted[lane].push_back({{a.x, a.y, a.z, a.w}, {b0, b1}});
    });
  }
  for (int lane = 0; lane < 32; ++lane) {
    size_t call = 0;
    Thread<Pair, kWarps>(p, block, lane).template run<kTiles>(warp, table, out, [] {}, [&](float* c, uint4, uint32_t, uint32_t) {
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k) {
          const uint32_t a = noted[row % 8 * 4 + k % 8 / 2].at(call).a[row / 8 + 2 * (k / 8)];
          c[i] += element<Pair>(a, k) * element<Pair>(noted[column * 4 + k % 8 / 2].at(call).b[k / 8], k);
        }
      }
      ++call;
    });
  }
}

template <typename Pair, int kWarps>
void run_grid(const Linear& p) {
  for (int64_t block = 0; block * kRows < p.w.rows; ++block) {
    alignas(16) uint32_t table[kTableWords];
    float sums[kWarps][kRows][kMostCount];
    std::memset(table, 0xff, sizeof table), std::memset(sums, 0xff, sizeof sums);  // NaN
    const auto thread = [&](int i) { return Thread<Pair, kWarps>(p, block, i % 32); };
    const auto run = p.count <= 8 ? run_warp<Pair, kWarps, 1> : run_warp<Pair, kWarps, 2>;
    for (int i = 0; i < 32 * kWarps; ++i) thread(i).fill(i, table);
    for (int warp = 0; warp < kWarps; ++warp) run(p, block, warp, table, sums[warp]);
    for (int i = 0; i < 32 * kWarps; ++i) thread(i).finish(i, sums);
  }
}

template <typename Pair>
void run_grid(const Linear& p) {
  (p.count % 2 ? run_grid<Pair, 8> : run_grid<Pair, 16>)(p);
}

extern "C" void decode_on_host(const Linear* p) {
  if (p->dtype == kBfloat16) run_grid<__nv_bfloat162>(*p);
  else run_grid<__half2>(*p);
}
