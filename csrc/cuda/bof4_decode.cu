// y = x W^T + bias for 1 to 16 rows of x in bf16 or fp16, on sm_80 and later. C ABI, loaded by ctypes.
#include <type_traits>

#include <cuda_runtime.h>

#include "bof4_thread.h"

namespace {

#define MMA(type)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "        \
      "{%0,%1,%2,%3};"                                                                                             \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <typename Pair, int kTiles>
__global__ void __launch_bounds__(kThreads) bof4_decode(const __grid_constant__ Linear p) {
  __shared__ float sums[kWarps][kRows][kMostCount];
  const Thread<Pair> thread(p, blockIdx.x, threadIdx.x % 32);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows the loop to be uniform
  thread.template run<kTiles>(warp, sums[warp], [](float* c, uint4 a, uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<Pair, __half2>) MMA("f16");
    else MMA("bf16");
  });
  __syncthreads();
  thread.finish(threadIdx.x, sums);
}

template <typename Pair>
void launch(const Linear& p, cudaStream_t stream) {
  const unsigned blocks = (p.w.rows + kRows - 1) / kRows;
  if (p.count <= 8) bof4_decode<Pair, 1><<<blocks, kThreads, 0, stream>>>(p);
  else bof4_decode<Pair, 2><<<blocks, kThreads, 0, stream>>>(p);
}

}  // namespace

// Launches on the current device. Returns null, or why it could not.
extern "C" const char* centrifuge_bof4_decode(const Linear* p, cudaStream_t stream) {
  if (p->count < 1 || p->count > kMostCount || p->w.columns > 1 << 30) return "the sizes are out of range";
  if (p->dtype == kBfloat16) launch<__nv_bfloat162>(*p, stream);
  else launch<__half2>(*p, stream);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
