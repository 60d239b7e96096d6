// Decoding: a two-bit copy of the keys, and scores from it. centrifuge/_quoka/reference.py defines the layout.

TARGET void index_page(const Prefill& p, int64_t sequence, int64_t head, int64_t page, float* keys) {
  const int64_t dim = round_up(p.dim, 16);
  for (int64_t t = 0; t < kIndexed; ++t) {
    read_row(p, key_at(p, p.k, sequence, head, page * kIndexed + t), p.k.step, p.dim, keys + t * dim);
    std::fill(keys + t * dim + p.dim, keys + (t + 1) * dim, 0.0f);
  }
  uint32_t *codes = index_at(p, sequence, head, page), *ranges = codes + 2 * dim;
  std::fill_n(codes, 2 * dim, 0);
  for (int64_t d = 0; d < dim; d += kLanes) {
    Vec low = at(keys + d), high = low;
    for (int64_t t = 1; t < kIndexed; ++t) low = -larger(-low, -at(keys + t * dim + d)), high = larger(high, at(keys + t * dim + d));
    const auto rounded = [](Vec x) TARGET { return (Vec)(((Words)x + 0x7fff + ((Words)x >> 16 & 1)) & 0xffff0000); };
    const Vec step = rounded(high * 0.25f - low * 0.25f), base = rounded(low + step * 0.5f);
    *reinterpret_cast<Words*>(ranges + d) = (Words)step | (Words)base >> 16;
    Words shifts;
    for (int lane = 0; lane < kLanes; ++lane) shifts[lane] = (d + lane) % 16 * 2;
    for (int64_t t = 0; t < kIndexed; ++t) {
      const Vec above = at(keys + t * dim + d) - base;
      const Words own = (Words)(-((above > step * 0.5f) + (above > step * 1.5f) + (above > step * 2.5f))) << shifts;
      uint32_t word = 0;
      for (int lane = 0; lane < kLanes; ++lane) word |= own[lane];
      codes[d / 16 * kIndexed + t] |= word;
    }
  }
}

// What scores a page for some heads of a group. Each pointer has a row for each head.
struct Scoring {
  int64_t dim;
  const float *q, *offsets;
  const float* prepared;  // q, as the way of scoring wants it
  const float* units;     // of `prepared`, in integers
  float* weights;
};

// Each head's score for a key whose codes are all 0.
template <int H>
TARGET inline void base_scores(const Scoring& s, const uint32_t* ranges, float* bases) {
  Vec sums[H] = {};
  for (int64_t d = 0; d < s.dim; d += kLanes) {
    const Vec base = (Vec)(*reinterpret_cast<const Words*>(ranges + d) << 16);
    for (int h = 0; h < H; ++h) sums[h] += *reinterpret_cast<const Vec*>(s.q + h * s.dim + d) * base;
  }
  for (int h = 0; h < H; ++h) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[h][lane];
    bases[h] = sum - s.offsets[h];
  }
}

// The largest score of H heads for each key of a page. Keys lie along the lanes. A code is masked where it lies in its
// half of the word, and `prepared` has its channel divided by that power of four.
template <int H>
TARGET void score_page(const Scoring& s, const uint32_t* codes, float* best) {
  const int64_t dim = s.dim;
  float bases[H], *weights = s.weights;
  base_scores<H>(s, codes + 2 * dim, bases);
  for (int64_t d = 0; d < dim; d += kLanes) {
    const Vec step = (Vec)(*reinterpret_cast<const Words*>(codes + 2 * dim + d) & 0xffff0000);
    for (int h = 0; h < H; ++h) at(weights + h * dim + d) = *reinterpret_cast<const Vec*>(s.prepared + h * dim + d) * step;
  }
  for (int64_t t = 0; t < kIndexed; t += 2 * kLanes) {
    Vec score[H][2] = {};
    for (int64_t d = 0; d < dim; d += 8) {
      __builtin_prefetch(codes + 3 * dim + (t * dim / 16 + d * kLanes / 8) * 3 / 2);
      const Words* source = reinterpret_cast<const Words*>(codes + d / 16 * kIndexed + t);
      const Words word[] = {source[0] >> static_cast<uint32_t>(d % 16 * 2), source[1] >> static_cast<uint32_t>(d % 16 * 2)};
      Words mask = Words{} + 3;
#pragma GCC unroll 1
      for (int j = 0; j < 8; ++j, mask <<= 2) {
        const Vec code[] = {__builtin_convertvector((Ints)(word[0] & mask), Vec), __builtin_convertvector((Ints)(word[1] & mask), Vec)};
#pragma GCC unroll 4
        for (int h = 0; h < H; ++h) score[h][0] += code[0] * weights[h * dim + d + j], score[h][1] += code[1] * weights[h * dim + d + j];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * H; ++i) at(best + t + i % 2 * kLanes) = larger(at(best + t + i % 2 * kLanes), score[i / 2][i % 2] + bases[i / 2]);
  }
}

#if defined(PAIRS_OF_INTEGERS)
// The same for 16-bit inputs, in 16-bit integers, which take two channels at once: j and j + 8 of each 16.
template <int H>
TARGET void score_page_in_integers(const Scoring& s, const uint32_t* codes, float* best) {
  const int64_t dim = s.dim;
  const __m256i_u *ranges = reinterpret_cast<const __m256i_u*>(codes + 2 * dim), *q = reinterpret_cast<const __m256i_u*>(s.prepared);
  float bases[H];
  base_scores<H>(s, codes + 2 * dim, bases);
  uint32_t widest = 0;  // steps are not negative, so they sort as their bits do
  for (int64_t d = 0; d < dim; ++d) widest = std::max(widest, codes[2 * dim + d] & 0x7fff0000);
  const float unit = std::max(bits_as<float>(widest), 1e-30f) / 32767;
  const __m256 inverse = _mm256_set1_ps(1 / unit), high = (__m256)_mm256_set1_epi32(0xffff0000);
  for (int64_t i = 0; i < dim / 16; ++i) {
    const auto step = [&](int64_t j) TARGET { return _mm256_cvtps_epi32(_mm256_and_ps((__m256)ranges[j], high) * inverse); };
    const __m256i steps = step(2 * i) | _mm256_slli_epi32(step(2 * i + 1), 16);
    for (int h = 0; h < H; ++h) reinterpret_cast<__m256i_u*>(s.weights)[i * H + h] = _mm256_mulhrs_epi16(q[h * dim / 8 + i], steps);
  }
  for (int64_t t = 0; t < kIndexed; t += 2 * kLanes) {
    Ints score[H][2] = {};
    const Word* weights = reinterpret_cast<const Word*>(s.weights);
    for (int64_t i = 0; i < dim / 16; ++i, weights += 8 * H) {
      for (int line = 0; line < 3 * kLanes; line += 16) __builtin_prefetch(codes + 6 * dim + (t * dim / 32 + i * kLanes) * 3 + line);
      const Words* source = reinterpret_cast<const Words*>(codes + i * kIndexed + t);
      Words word[] = {source[0], source[1]};
#pragma GCC unroll 1
      for (int j = 0; j < 8; ++j, word[0] >>= 2, word[1] >>= 2) {
#pragma GCC unroll 8
        for (int k = 0; k < 2 * H; ++k)
          score[k / 2][k % 2] = PAIRS_OF_INTEGERS(score[k / 2][k % 2], word[k % 2] & 0x30003, weights[k / 2 * 8 + j] + Words{});
      }
    }
#pragma GCC unroll 8
    for (int k = 0; k < 2 * H; ++k) {
      const Vec own = __builtin_convertvector(score[k / 2][k % 2], Vec) * (32768 * unit * s.units[k / 2]) + bases[k / 2];
      at(best + t + k % 2 * kLanes) = larger(at(best + t + k % 2 * kLanes), own);
    }
  }
}
#endif

// Fills scratch.ranks for a chunk of one query.
TARGET void score_indexed(const Prefill& p, const Chunk& chunk, int64_t head, const Scratch& scratch) {
  const int64_t dim = round_up(p.dim, 16);
  std::vector<float> memory((2 * p.group + 4) * dim + p.group * (2 + kSampledKeys));
  float *q = memory.data(), *prepared = q + p.group * dim, *weights = prepared + p.group * dim;
  float *offsets = weights + 4 * dim, *units = offsets + p.group, *sampled = units + p.group;
  for (int64_t g = 0; g < p.group; ++g) {
    read_row(p, query_at(p, p.q, chunk, head * p.group + g, 0), p.q.step, p.dim, q + g * dim);
    for (int64_t d = 0; d < p.dim; ++d) prepared[g * dim + d] = (q[g * dim + d] *= p.scale) / (1 << d % 8 * 2);
  }
  std::array ways{score_page<1>, score_page<2>, score_page<3>, score_page<4>};
#if defined(PAIRS_OF_INTEGERS)
  for (int64_t g = 0; g < p.group && p.dtype != kFloat32; ++g) {
    ways = {score_page_in_integers<1>, score_page_in_integers<2>, score_page_in_integers<3>, score_page_in_integers<4>};
    const float* own = q + g * dim;
    units[g] = 1e-30f;
    for (int64_t d = 0; d < dim; ++d) units[g] = std::max(units[g], std::abs(own[d]) / 32767);
    const auto rounded = [&](int64_t d) { return static_cast<uint32_t>(std::lrint(own[d] / units[g])) & 0xffff; };
    for (int64_t i = 0; i < dim / 2; ++i) reinterpret_cast<Word*>(prepared + g * dim)[i] = rounded(i + i / 8 * 8) | rounded(i + i / 8 * 8 + 8) << 16;
  }
#endif
  for (int64_t j = 0; j < kSampledKeys; ++j) prefetch_row(p, p.k, p.dim, chunk.sequence, head, j * chunk.past / kSampledKeys);
  for (int64_t j = 0; j < kSampledKeys; ++j) {
    read_row(p, key_at(p, p.k, chunk.sequence, head, j * chunk.past / kSampledKeys), p.k.step, p.dim, scratch.row);
    for (int64_t g = 0; g < p.group; ++g) sampled[g * kSampledKeys + j] = dot(q + g * dim, scratch.row, p.dim);
  }
  for (int64_t g = 0; g < p.group; ++g, sampled += kSampledKeys) {
    float top = *std::max_element(sampled, sampled + kSampledKeys), sum = 0;
    for (int64_t j = 0; j < kSampledKeys; ++j) sum += std::exp(sampled[j] - top);
    offsets[g] = top + std::log(sum);
  }
  for (int64_t key = 0; key < chunk.past - p.window; key += kIndexed) {
    const uint32_t* codes = index_at(p, chunk.sequence, head, key / kIndexed);
    float best[kIndexed];
    std::fill_n(best, kIndexed, -INFINITY);
    for (int64_t g = 0; g < p.group; g += 4) {
      const Scoring scoring{dim, q + g * dim, offsets + g, prepared + g * dim, units + g, weights};
      ways[std::min<int64_t>(4, p.group - g) - 1](scoring, codes, best);
    }
    for (int64_t t = 0; t < kIndexed; ++t) scratch.ranks[key + t] = rank_of(best[t]);
  }
}
