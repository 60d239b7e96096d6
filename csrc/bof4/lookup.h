// Turns codes into levels, with the table in registers. These are templates so that each instruction set
// compiles its own branch alone. A template's V is fully aligned, unlike Words, so arrays passed in must be too.

#if defined(__x86_64__) && !defined(CENTRIFUGE_EMULATE)
#define NATIVE_512
#endif

template <typename V = Words>
TARGET inline V load(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

TARGET inline Words lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// table[index % kLanes]
template <typename V>
TARGET inline V permute(V table, V index) {
#if defined(NATIVE_512)
  if constexpr (sizeof(V) == 64) return (V)_mm512_permutexvar_epi32((__m512i)index, (__m512i)table);
#endif
#if defined(__x86_64__)
  if constexpr (sizeof(V) == 32) return (V)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)index);
#endif
  V out{};
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = table[index[lane] % kLanes];
  return out;
}

// Entry index % 16 of a table that fills 16 / kLanes vectors.
template <typename V>
TARGET inline V lookup(const V* table, V index) {
  if constexpr (sizeof(V) == 64) return permute(table[0], index);
  if constexpr (sizeof(V) == 32) return (Ints)(index << 28) < 0 ? permute(table[1], index) : permute(table[0], index);
  V out{};
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = reinterpret_cast<const Word*>(table)[index[lane] % 16];
  return out;
}

// With kPairs: for each half of a lane, entry index % 32 of a table of halves.
template <typename V>
TARGET inline V lookup_pairs(V table, V index) {
#if defined(BF16_INSTRUCTION)
  if constexpr (kPairs) return (V)_mm512_permutexvar_epi16((__m512i)index, (__m512i)table);
#endif
  V out{};
  const auto half = [&](uint32_t i) TARGET { return table[i / 2 % kLanes] >> i % 2 * 16 & 0xffff; };
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = half(index[lane]) | half(index[lane] >> 16) << 16;
  return out;
}

// Such a table, in bf16.
template <typename V = Words>
TARGET inline V table_of_halves(Vec first, Vec second) {
#if defined(BF16_INSTRUCTION)
  if constexpr (kPairs) return (V)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first);
#endif
  uint16_t halves[2 * kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = to_bf16(first[i]), halves[kLanes + i] = to_bf16(second[i]);
  return load<V>(halves);
}

// A byte in each lane.
template <typename V = Words>
TARGET inline V widen(const uint8_t* bytes) {
#if defined(NATIVE_512)
  if constexpr (sizeof(V) == 64) return (V)_mm512_cvtepu8_epi32(load<__m128i>(bytes));
#endif
#if defined(__x86_64__)
  if constexpr (sizeof(V) == 32) return (V)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)));
#endif
  V out{};
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = bytes[lane];
  return out;
}

// A vector of codes is a group of 8 kLanes weights, which decodes to kSteps vectors with no move across lanes:
// lane l of step i holds weight 8 l + i and, with kPairs, also weight 8 l + i + 4. It is x that is reordered.
constexpr int64_t kGroup = 8 * kLanes, kSteps = kPairs ? 4 : 8;

template <typename V = Words>
struct alignas(64) Decoder {
  V table[4];

  TARGET explicit Decoder(const float* levels) {
    if constexpr (kPairs) {  // twice, as vpermw reads a fifth bit of the index
      table[0] = table_of_halves<V>(load<Vec>(levels), load<Vec>(levels));
    } else if constexpr (sizeof(V) == 32) {  // a table for each byte of the levels, as vpshufb takes it
      uint8_t planes[4][32];
      for (int i = 0; i < 128; ++i) planes[i / 32][i % 32] = bits_as<uint32_t>(levels[i % 16]) >> i / 32 * 8;
      std::memcpy(table, planes, sizeof planes);
    } else {
      std::memcpy(table, levels, 64);
    }
  }

  __attribute__((always_inline)) TARGET void decode(V codes, V* steps) const {
#if defined(NATIVE_512)
    if constexpr (sizeof(V) == 64) asm("" : "+v"(codes));  // or each shift loads them again, across cache lines
#endif
#if defined(__x86_64__)
    if constexpr (sizeof(V) == 32) {
      const __m128i transpose = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
      const V bytes = (V)_mm256_shuffle_epi8((__m256i)codes, _mm256_broadcastsi128_si256(transpose));
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        __m256i b[4];
        for (int i = 0; i < 4; ++i) b[i] = _mm256_shuffle_epi8((__m256i)table[i], (__m256i)(bytes >> 4 * odd & 0x0f0f0f0f));
        const __m256i low[] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
        const __m256i high[] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
        for (int i = 0; i < 2; ++i) {
          steps[4 * i + odd] = (V)_mm256_unpacklo_epi16(low[i], high[i]);
          steps[4 * i + odd + 2] = (V)_mm256_unpackhi_epi16(low[i], high[i]);
        }
      }
      return;
    }
#endif
#pragma GCC unroll 8
    for (int i = 0; i < kSteps; ++i) {
      steps[i] = kPairs ? lookup_pairs(table[0], codes >> 4 * i) : lookup(table, codes >> 4 * i);
    }
  }
};
