// Products in integers, for AVX2, where they take half of the instructions that floats do, or a third.
//
// Each lane sums 8 products, and has its own scale for those 8 inputs. With 16 bits, levels and inputs keep 14, which
// is more than bf16 holds. With 8, levels keep 7 and inputs 8: that is lossy, and an option.

// A row of x takes 8 vectors for each group: its integers, for 8 bits what undoes the levels' offset, and its scales.
constexpr int kScalesAt = 4;

template <int kBits>
TARGET void arrange_integers(const Linear& p, int64_t row) {
  constexpr float kMost = kBits == 8 ? 127 : 16383, kUnit = kBits == 8 ? 64 : 16384;
  const int64_t groups = groups_of(p.w), first = row / kTile * kTile, tile = std::min(kTile, p.count - first);
  Words* target = reinterpret_cast<Words*>(p.scratch) + (first * groups + row - first) * kSteps;
  for (int64_t g = 0; g < groups; ++g, target += tile * kSteps) {
    float x[kGroup] = {};
    read_group(p, row, g, x);
    Vec own[8], peak{}, poison{};
    for (int i = 0; i < 8; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {  // as the look-up leaves the weights
        own[i][lane] = x[kBits == 8 ? 8 * lane + i : lane / 4 * 32 + i / 4 * 16 + lane % 4 * 4 + i % 4];
      }
      peak = larger(peak, larger(own[i], -own[i])), poison += own[i] * 0.0f;
    }
    const Vec inverse = peak > 1e-33f ? kMost / peak : Vec{};
    Words q[8], sum{};
    for (int i = 0; i < 8; ++i) sum += q[i] = (Words)_mm256_cvtps_epi32((__m256)(own[i] * inverse));
    for (int odd = 0; odd < 2; ++odd) {
      if (kBits == 8) {
        target[odd] = (q[odd] & 255) | (q[odd + 2] & 255) << 8 | (q[odd + 4] & 255) << 16 | q[odd + 6] << 24;
      } else {
        for (int i = 0; i < 2; ++i) target[2 * odd + i] = (q[4 * i + odd] & 0xffff) | q[4 * i + odd + 2] << 16;
      }
    }
    if (kBits == 8) target[2] = sum << 6;
    target[kScalesAt] = (Words)(peak * (1 / (kMost * kUnit)) + poison);
  }
}

template <int M, int kBits, bool kOneBlock>
TARGET void sum_integers(const Linear& p, const Panel& panel, int64_t first, Vec (*sums)[kTile]) {
  constexpr int64_t kStretch = 24576 / (M * 5 * sizeof(Words));
  uint8_t planes[2][32];
  for (int i = 0; i < 16; ++i) {
    const int level = _mm_cvtss_si32(_mm_set_ss(kBits == 8 ? p.w.levels[i] * 64 + 64 : p.w.levels[i] * 16384));
    planes[0][i] = planes[0][16 + i] = level, planes[1][i] = planes[1][16 + i] = level >> 8;
  }
  const __m256i low = load<__m256i>(planes[0]), high = load<__m256i>(planes[1]), ones = _mm256_set1_epi16(1);
  const int64_t groups = groups_of(p.w), blocks = p.w.blocks, shift = __builtin_ctzll(p.w.block);
  const Words* arranged = reinterpret_cast<const Words*>(p.scratch) + first * groups * kSteps;
  const uint8_t* next = panel.next;
  for (int64_t start = 0; start < groups; start += kStretch) {
    const int64_t end = std::min(start + kStretch, groups);
    for (int64_t row = 0; row < panel.rows; ++row) {
      const uint8_t* codes = panel.codes + (row * blocks << (shift - 1));
      const float* scales = panel.scales + row * blocks;
      Vec sum[M];
#pragma GCC unroll 8
      for (int m = 0; m < M; ++m) sum[m] = start ? sums[row][m] : Vec{};
#pragma GCC unroll 2
      for (int64_t g = start; g < end; ++g, next += sizeof(Words)) {
        __builtin_prefetch(next, 0, 2);
        const Words bytes = load(codes + g * sizeof(Words));
        const Vec scale = kOneBlock ? splat(scales[g])
                                    : (Vec)permute(load(scales + (g * kGroup >> shift)), lane_numbers() * 8 >> (int)shift);
        __m256i w[4];
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; ++odd) {
          const __m256i index = (__m256i)(bytes >> 4 * odd & 0x0f0f0f0f), a = _mm256_shuffle_epi8(low, index);
          if (kBits == 8) {
            w[odd] = a;
          } else {
            const __m256i b = _mm256_shuffle_epi8(high, index);
            w[2 * odd] = _mm256_unpacklo_epi8(a, b), w[2 * odd + 1] = _mm256_unpackhi_epi8(a, b);
          }
        }
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) {
          const Words* x = arranged + (g * M + m) * kSteps;
          Words dot = kBits == 8 ? -x[2] : Words{};
#pragma GCC unroll 4
          for (int i = 0; i < kBits / 4; ++i) {
            dot += (Words)(kBits == 8 ? _mm256_madd_epi16(_mm256_maddubs_epi16(w[i], (__m256i)x[i]), ones)
                                      : _mm256_madd_epi16(w[i], (__m256i)x[i]));
          }
          sum[m] += (Vec)_mm256_cvtepi32_ps((__m256i)dot) * (Vec)x[kScalesAt] * scale;
        }
      }
#pragma GCC unroll 8
      for (int m = 0; m < M; ++m) sums[row][m] = sum[m];
    }
  }
}

template <int kBits, int M>
TARGET void integer_tile(const Linear& p, const Decoder<>&, const Panel& panel, int64_t first, Vec (*sums)[kTile]) {
  if (p.w.block == kGroup) sum_integers<M, kBits, true>(p, panel, first, sums);
  else sum_integers<M, kBits, false>(p, panel, first, sums);
  finish_tile<M>(p, panel, first, sums);
}

template <int kBits>
TARGET void multiply_integers(const Linear& p, int64_t first, int64_t last, float* scratch) {
  static constexpr Tile tiles[kTile] = {integer_tile<kBits, 1>, integer_tile<kBits, 2>, integer_tile<kBits, 3>,
                                        integer_tile<kBits, 4>, integer_tile<kBits, 5>, integer_tile<kBits, 6>,
                                        integer_tile<kBits, 7>, integer_tile<kBits, 8>};
  in_panels(p, first, last, scratch, tiles);
}
