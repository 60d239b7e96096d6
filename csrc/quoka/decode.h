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

// The largest score of H heads for each key of a page. Keys lie along the lanes. A code is masked where it lies in its
// half of the word, and `q_shifted` has its channel divided by that power of four.
template <int H>
TARGET inline void score_page(const uint32_t* codes, int64_t dim, const float* q, const float* q_shifted,
                              const float* offsets, float* weights, float* best) {
  Vec sums[H] = {};
  for (int64_t d = 0; d < dim; d += kLanes) {
    const Words range = *reinterpret_cast<const Words*>(codes + 2 * dim + d);
    for (int h = 0; h < H; ++h) {
      sums[h] += *reinterpret_cast<const Vec*>(q + h * dim + d) * (Vec)(range << 16);
      at(weights + h * dim + d) = *reinterpret_cast<const Vec*>(q_shifted + h * dim + d) * (Vec)(range & 0xffff0000);
    }
  }
  float bases[H];
  for (int h = 0; h < H; ++h) {
    bases[h] = -offsets[h];
    for (int lane = 0; lane < kLanes; ++lane) bases[h] += sums[h][lane];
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

// Fills scratch.ranks for a chunk of one query.
TARGET void score_indexed(const Prefill& p, const Chunk& chunk, int64_t head, const Scratch& scratch) {
  const int64_t dim = round_up(p.dim, 16);
  std::vector<float> memory((2 * p.group + 4) * dim + p.group * (1 + kSampledKeys));
  float *q = memory.data(), *q_shifted = q + p.group * dim, *weights = q_shifted + p.group * dim;
  float *offsets = weights + 4 * dim, *sampled = offsets + p.group;
  for (int64_t g = 0; g < p.group; ++g) {
    read_row(p, query_at(p, p.q, chunk, head * p.group + g, 0), p.q.step, p.dim, q + g * dim);
    for (int64_t d = 0; d < p.dim; ++d) q_shifted[g * dim + d] = (q[g * dim + d] *= p.scale) / (1 << d % 8 * 2);
  }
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
      const auto some = std::array{score_page<1>, score_page<2>, score_page<3>, score_page<4>}[std::min<int64_t>(4, p.group - g) - 1];
      some(codes, dim, q + g * dim, q_shifted + g * dim, offsets + g, weights, best);
    }
    for (int64_t t = 0; t < kIndexed; ++t) scratch.ranks[key + t] = rank_of(best[t]);
  }
}
