// Compiles the header KERNELS once for each instruction set, through `target` attributes. The
// caller picks a namespace at run time, so the library itself loads on any CPU of its architecture.

// Tiny probabilities times tiny gradients are denormal, which costs x86 a hundredfold.
struct FlushDenormals {
#if defined(__x86_64__)
  unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

constexpr bool kPairs = false;  // whether products take bf16 as it is, two numbers to a lane

namespace portable {
#define TARGET
constexpr int kLanes = 4, kVectors = 2;
#include "vectors.h"
#include KERNELS
#undef TARGET
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma")))
#define PAIRS_OF_INTEGERS(sum, a, b) (sum + (Ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
constexpr int kLanes = 8, kVectors = 2;
#include "vectors.h"
#include KERNELS
#undef PAIRS_OF_INTEGERS
#undef TARGET
}  // namespace avx2

// Tests define CENTRIFUGE_EMULATE, to run the 16-lane code on any CPU with AVX2.
#if defined(CENTRIFUGE_EMULATE)
#define WIDE(features) __attribute__((target("avx2,fma")))
#else
#define WIDE(features) __attribute__((target(features)))
#endif

namespace avx512 {
#define TARGET WIDE("avx512f,avx512dq,fma")
constexpr int kLanes = 16, kVectors = 4;
#include "vectors.h"
#include KERNELS
#undef TARGET
}  // namespace avx512

#if defined(WITH_BF16)
namespace avx512_bf16 {
#define TARGET WIDE("avx512f,avx512dq,avx512bw,avx512bf16,avx512vnni,fma")
#if !defined(CENTRIFUGE_EMULATE)
#define BF16_INSTRUCTION
#define PAIRS_OF_INTEGERS(sum, a, b) (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)(a), (__m512i)(b))
#endif
constexpr int kLanes = 16, kVectors = 4;
constexpr bool kPairs = true;
#include "vectors.h"
#include KERNELS
#undef TARGET
}  // namespace avx512_bf16
#endif
#else
namespace avx2 = portable;
namespace avx512 = portable;
namespace avx512_bf16 = portable;
#endif
