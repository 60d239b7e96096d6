// y = x W^T + bias for 1 to 16 rows of x in bf16 or fp16, on sm_80 and later. C ABI, loaded by ctypes.
#include <type_traits>

#include <cuda_runtime.h>

#include "decode_thread.h"

namespace {

#define MMA(type)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "        \
      "{%0,%1,%2,%3};"                                                                                             \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <typename Pair, int kWarps, int kTiles>
__global__ void __launch_bounds__(32 * kWarps) bof4_decode(const __grid_constant__ Linear p) {
  __shared__ __align__(16) uint32_t table[kTableWords];
  __shared__ float sums[kWarps][kRows][kMostCount];
  const Thread<Pair, kWarps> thread(p, blockIdx.x, threadIdx.x % 32);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows the loop to be uniform
  const auto ready = [&] {
    thread.fill(threadIdx.x, table);
    __syncthreads();
  };
  thread.template run<kTiles>(warp, table, sums[warp], ready, [](float* c, uint4 a, uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<Pair, __half2>) MMA("f16");
    else MMA("bf16");
  });
  __syncthreads();
  thread.finish(threadIdx.x, sums);
}

// The fewer the blocks, the more warps share a block's columns.
template <typename Pair, int kTiles>
void launch(const Linear& p, cudaStream_t stream) {
  const unsigned blocks = (p.w.rows + kRows - 1) / kRows;
  if (blocks <= 256 && p.w.columns > 8 * kStep) bof4_decode<Pair, 16, kTiles><<<blocks, 32 * 16, 0, stream>>>(p);
  else bof4_decode<Pair, 8, kTiles><<<blocks, 32 * 8, 0, stream>>>(p);
}

}  // namespace

// Launches on the current device. Returns null, or why it could not.
extern "C" const char* centrifuge_bof4_decode(const Linear* p, cudaStream_t stream) {
  if (p->count < 1 || p->count > kMostCount || p->w.columns > 1 << 30) return "the sizes are out of range";
  if (p->dtype == kBfloat16) (p->count <= 8 ? launch<__nv_bfloat162, 1> : launch<__nv_bfloat162, 2>)(*p, stream);
  else (p->count <= 8 ? launch<__half2, 1> : launch<__half2, 2>)(*p, stream);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
