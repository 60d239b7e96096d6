// Runs a plan's fused kernel: a list of instructions on one row at a time, which so stays in cache.
// centrifuge/_training/filtering/replay/plan/on_cpu.py writes the list.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "../shared/dtypes.h"

enum Code { kLoad, kStore, kConstant, kWithin, kAdd, kSub, kMul, kDiv, kSqrt, kRsqrt, kExp, kErf, kAtMost, kSelect, kRound, kSum };
constexpr int64_t kBool = 3, kWidest = 16;  // a fourth dtype; the lanes of the widest vector

// A register holds a row in fp32. One with the same value in all columns holds a single vector, and has the mask 0.
struct Register {
  int64_t number, mask;
};

struct Instruction {
  int64_t code;
  Register target, a, b, c;
  int64_t dtype, size;                 // size: of a run of columns that lie side by side, or that are summed
  int64_t pointer, period, row_stride;  // period: which one, for a row of the whole batch; else -1
  const int64_t* table;                 // each run's start is table[2 i] + n table[2 i + 1]; or a flag for each column
  double constant;
};

struct Fused {
  int64_t width, registers, count;
  const Instruction* instructions;
};

// After `n` and the kept rows' index come the pointers, and then the periods.
struct Launch {
  int64_t n;
  const int64_t* index;
  int64_t words[];
};

namespace {

#include "../shared/halves.h"

constexpr int64_t padded(int64_t width) { return (width + kWidest - 1) / kWidest * kWidest; }

#define KERNELS "../training/fused_rows.h"
#include "../shared/targets.h"

}  // namespace

// Returns 1 if memory ran out.
extern "C" int centrifuge_fused_rows(const Fused* kernel, const Launch* launch, int isa, int threads) {
  const auto run = isa == 2 ? avx512::run : isa == 1 ? avx2::run : portable::run;
  int failed = 0;
#pragma omp parallel num_threads(threads) if (launch->n * kernel->width > 16384) reduction(| : failed)
  {
    float* registers = static_cast<float*>(std::calloc(kernel->registers * padded(kernel->width), sizeof(float)));
    failed = !registers;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < launch->n; ++row) {
      if (registers) run(*kernel, *launch, row, registers);
    }
    std::free(registers);
  }
  return failed;
}
