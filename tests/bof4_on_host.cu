// Runs the CUDA decode kernel's threads one after another, with mma.m16n8k16 written out from PTX's fragment layouts.
#include <vector>

#include "bof4_thread.h"

struct Operands {
  uint32_t a[4], b[2];
};

template <typename Pair>
float element(uint32_t word, int k) {
  const Pair pair = bits_as<Pair>(word);
  return float(k % 2 ? pair.y : pair.x);
}

// A warp runs twice: to note each lane's operands, and then to use them.
template <typename Pair, int kTiles>
void run_warp(const Linear& p, int64_t block, int warp, float (*out)[kMostCount]) {
  std::vector<Operands> noted[32];
  for (int lane = 0; lane < 32; ++lane) {
    Thread<Pair>(p, block, lane).template run<kTiles>(warp, out, [&](float*, uint4 a, uint32_t b0, uint32_t b1) {
      noted[lane].push_back({{a.x, a.y, a.z, a.w}, {b0, b1}});
    });
  }
  for (int lane = 0; lane < 32; ++lane) {
    size_t call = 0;
    Thread<Pair>(p, block, lane).template run<kTiles>(warp, out, [&](float* c, uint4, uint32_t, uint32_t) {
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

template <typename Pair>
void run_grid(const Linear& p) {
  for (int64_t block = 0; block * kRows < p.w.rows; ++block) {
    float sums[kWarps][kRows][kMostCount];
    std::memset(sums, 0xff, sizeof sums);  // NaN
    for (int warp = 0; warp < kWarps; ++warp) (p.count <= 8 ? run_warp<Pair, 1> : run_warp<Pair, 2>)(p, block, warp, sums[warp]);
    for (int thread = 0; thread < kThreads; ++thread) Thread<Pair>(p, block, thread % 32).finish(thread, sums);
  }
}

extern "C" void decode_on_host(const Linear* p) { (p->dtype == kBfloat16 ? run_grid<__nv_bfloat162> : run_grid<__half2>)(*p); }
