// Products run on 32-bit words. A word is one fp32 number or, with kPairs, two bf16 numbers that
// are neighbours along the summed dimension.

typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr int64_t words(int64_t numbers) { return kPairs ? (numbers + 1) / 2 : numbers; }

TARGET inline Vec multiply_add(Vec sum, Words a, Words b) {
#if defined(BF16_INSTRUCTION)
  return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)b, (__m512bh)a);
#else
  if (kPairs) return sum + (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000) + (Vec)(a << 16) * (Vec)(b << 16);
  return sum + (Vec)a * (Vec)b;
#endif
}
