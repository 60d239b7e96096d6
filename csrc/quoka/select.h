// Chooses a chunk's keys: probes from its queries, a score for each earlier key, and the best of those.

constexpr int kWidth = kVectors * kLanes;

// Reads one head's queries into scratch.chunk, and their mean into scratch.row.
TARGET void read_chunk(const Prefill& p, const Chunk& chunk, int64_t head, const Scratch& scratch) {
  const int64_t dim = p.dim;
  float* mean = scratch.row;
  std::fill(mean, mean + dim, 0.0f);
  for (int64_t i = 0; i < chunk.count; ++i) {
    float* q = scratch.chunk + i * dim;
    read_row(p, query_at(p, p.q, chunk, head, i), p.q.step, dim, q);
    for (int64_t d = 0; d < dim; ++d) mean[d] += q[d];
  }
  for (int64_t d = 0; d < dim; ++d) mean[d] /= chunk.count;
}

// An integer that sorts as the float does. It orders NaN too, so that no sort can run out of bounds.
TARGET inline int32_t rank_of(float x) {
  const int32_t bits = bits_as<int32_t>(x), sign = bits >> 31;
  return ((bits & 0x7fffffff) ^ sign) - sign;
}

// Inverse of `rank_of`.
TARGET inline float float_of(int32_t rank) {
  const int32_t sign = rank >> 31;
  return bits_as<float>(((rank ^ sign) - sign) | (sign & INT32_MIN));
}

// Adds this head's share to `count` probes.
TARGET void add_paper_probes(const Prefill& p, int64_t n, int64_t count, const Scratch& scratch) {
  const int64_t dim = p.dim;
  int32_t *likeness = reinterpret_cast<int32_t*>(scratch.chunk + p.chunk * dim), *order = likeness + p.chunk;
  for (int64_t i = 0; i < n; ++i) {
    float* q = scratch.chunk + i * dim;
    const float inverse = 1 / std::max(std::sqrt(dot(q, q, dim)), kTiny);
    for (int64_t d = 0; d < dim; ++d) q[d] *= inverse;
    likeness[i] = rank_of(dot(q, scratch.row, dim)), order[i] = static_cast<int32_t>(i);
  }
  const auto before = [=](int32_t a, int32_t b) { return likeness[a] != likeness[b] ? likeness[a] < likeness[b] : a < b; };
  if (n > count) std::partial_sort(order, order + count, order + n, before);
  const float share = 1.0f / p.group;
  for (int64_t slot = 0; slot < count; ++slot)
    for (int64_t d = 0; d < dim; ++d) scratch.probes[slot * dim + d] += share * scratch.chunk[order[slot] * dim + d];
}

TARGET void pooled_probes(const Prefill& p, int64_t n, int64_t count, float* probes, const Scratch& scratch) {
  const int64_t dim = p.dim;
  const float* mean = scratch.row;
  for (int64_t slot = 0, i = 0; slot < count; ++slot) {
    float *probe = probes + slot * dim, squares = 0;
    for (; i < n && i * count / n == slot; ++i) {
      float* offset = scratch.chunk + i * dim;
      for (int64_t d = 0; d < dim; ++d) offset[d] -= mean[d];
      const float weight = dot(offset, offset, dim);
      for (int64_t d = 0; d < dim; ++d) probe[d] += weight * offset[d];
      squares += weight * weight;
    }
    const float inverse = 1 / std::max(std::sqrt(squares), kTiny);
    for (int64_t d = 0; d < dim; ++d) probe[d] = mean[d] + inverse * probe[d];
  }
}

// Fills scratch.probes, and returns how many there are.
TARGET int64_t make_probes(const Prefill& p, const Chunk& chunk, int64_t kv_head, const Scratch& scratch) {
  int64_t total = 0;
  std::fill_n(scratch.probes, probes_per_chunk(p, kv_head) * p.dim, 0.0f);
  for (int64_t head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head) {
    const int64_t count = std::min<int64_t>(queries_of(p, head), chunk.count);
    read_chunk(p, chunk, head, scratch);
    if (p.paper) add_paper_probes(p, chunk.count, count, scratch);
    else if (count == chunk.count) std::copy_n(scratch.chunk, count * p.dim, scratch.probes + total * p.dim);
    else pooled_probes(p, chunk.count, count, scratch.probes + total * p.dim, scratch);
    total = p.paper ? count : total + count;
  }
  return total;
}

// The log-sum-exp of each probe in scratch.probes over the chunk's sample of keys.
TARGET void sample_keys(const Prefill& p, const Chunk& chunk, int64_t head, int64_t count, float* lse, const Scratch& scratch) {
  const int64_t depth = words(p.dim), row = pitch(depth), half = kSampledKeys / 2;
  for (int64_t j = 0; j < kSampledKeys; ++j) {
    float* target = (j < half ? scratch.keys : scratch.values) + j % half * row;
    read_words(p, key_at(p, p.k, chunk.sequence, head, j * chunk.past / kSampledKeys), p.k.step, target);
  }
  alignas(64) float s[kSampledKeys * kWidth];
  for (int64_t column = 0; column < count; column += kWidth) {
    const float* probes = scratch.q_t;
    for (int64_t c = 0; c < kWidth; ++c)
      put_column(scratch.probes + std::min(column + c, count - 1) * p.dim, depth, kWidth, c, scratch.q_t);
    multiply<kVectors>({scratch.keys, row, 1, probes, s, kWidth, half, depth, nullptr});
    multiply<kVectors>({scratch.values, row, 1, probes, s + half * kWidth, kWidth, half, depth, nullptr});
    for (int c = 0; c < kWidth; c += kLanes) {
      Vec top = splat(-INFINITY), sum = {};
      for (int j = 0; j < kSampledKeys; ++j) top = larger(top, at(s + j * kWidth + c) *= p.scale);
      for (int j = 0; j < kSampledKeys; ++j) sum += exp(at(s + j * kWidth + c) - top);
      for (int lane = 0; lane < kLanes; ++lane) lse[column + c + lane] = top[lane] + std::log(sum[lane]);
    }
  }
}

// Fills scratch.ranks for `count` chunks of one sequence, in one pass over its keys.
//
// Column c holds a probe of chunk c % lanes, so the maximum over a chunk's probes is a maximum of
// whole vectors. Spare columns repeat a probe.
TARGET void score_keys(const Prefill& p, const Chunk* chunks, int64_t count, int64_t head, const Scratch& scratch) {
  const int64_t depth = words(p.dim), row = pitch(depth), lanes = count == 3 ? 4 : count;
  const int64_t columns = round_up(lanes * probes_per_chunk(p, head), kWidth);
  float *offsets = scratch.offsets, *lse = offsets + columns;
  for (int64_t lane = 0, probes = 0; lane < lanes; ++lane) {
    if (lane < count) {
      probes = make_probes(p, chunks[lane], head, scratch);
      for (int64_t i = 0; i < probes; ++i) {  // rounded to the input's dtype, as a GPU's tensor cores need them
        write_row(p, scratch.probes + i * p.dim, p.dim, reinterpret_cast<char*>(scratch.row), 1);
        read_words(p, reinterpret_cast<char*>(scratch.row), 1, scratch.probes + i * p.dim);
      }
      if (!p.paper) sample_keys(p, chunks[lane], head, probes, lse, scratch);
    }
    for (int64_t c = lane; c < columns; c += lanes) {
      put_column(scratch.probes + c / lanes % probes * p.dim, depth, kWidth, c, scratch.probes_t);
      offsets[c] = p.paper ? 0.0f : lse[c / lanes % probes];
    }
  }

  const int64_t sequence = chunks->sequence, end = chunks[count - 1].past - p.window;
  const int64_t bytes = p.k.step == 1 ? p.dim * (p.dtype == kFloat32 ? 4 : 2) : 0;
  const float scale = p.paper ? 1.0f : p.scale;
  for (int64_t key = p.sinks; key < end; key += kKeys) {
    const int64_t keys = std::min<int64_t>(kKeys, end - key);
    float lengths[kKeys];
    for (int64_t j = 0; j < keys; ++j) {
      const char* later = key_at(p, p.k, sequence, head, std::min(key + j + 16, end - 1));
      for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(later + line);
      const char* source = key_at(p, p.k, sequence, head, key + j);
      float* k = scratch.keys + j * row;
      read_words(p, source, p.k.step, k);
      if (p.paper && kPairs) read_row(p, source, p.k.step, p.dim, k = scratch.row);
      lengths[j] = p.paper ? std::max(std::sqrt(dot(k, k, p.dim)), kTiny) : 1.0f;
    }
    Vec tops[kKeys];
    for (int64_t j = 0; j < keys; ++j) tops[j] = splat(-INFINITY);
    for (int64_t first = 0; first < columns; first += kWidth) {  // a tile at a time, so that its scores stay in L1
      multiply<kVectors>({scratch.keys, row, 1, scratch.probes_t + first * depth, scratch.scores, kWidth, keys, depth, nullptr});
      for (int64_t j = 0; j < keys; ++j)
        for (int c = 0; c < kWidth; c += kLanes)
          tops[j] = larger(tops[j], at(scratch.scores + j * kWidth + c) * scale - at(offsets + first + c));
    }
    for (int64_t j = 0; j < keys; ++j) {
      const Vec top = tops[j];
      float best[4] = {top[0], top[1], top[2], top[3]};
      for (int lane = 4; lane < kLanes; ++lane) best[lane % 4] = std::max(best[lane % 4], top[lane]);
      for (int64_t lane = lanes; lane < 4; ++lane) best[lane & (lanes - 1)] = std::max(best[lane & (lanes - 1)], best[lane]);
      for (int64_t i = 0; i < count; ++i) scratch.ranks[i * p.longest + key + j] = rank_of(best[i] / lengths[j]);
    }
  }
}

TARGET inline int32_t kth_largest(int32_t* x, int64_t n, int64_t k) {
  std::nth_element(x, x + k - 1, x + n, std::greater<int32_t>());
  return x[k - 1];
}

// Fills scratch.chosen with the chunk's `keep` positions, in order. The earlier key wins a tie.
TARGET void choose_keys(const Prefill& p, const Chunk& chunk, const int32_t* ranks, const Scratch& scratch) {
  const int64_t end = chunk.past - p.window, wanted = chunk.keep - p.sinks - p.window;
  int32_t *best = scratch.chosen + p.sinks, *__restrict spare = scratch.spare;
  if (wanted) {
    // Of the maxima of 2 * wanted disjoint sets of keys, the median is a floor that few other keys reach.
    const int64_t sets = std::min(2 * wanted, end - p.sinks);
    std::copy(ranks + p.sinks, ranks + p.sinks + sets, spare);
    for (int64_t key = p.sinks + sets; key < end; key += sets)
      for (int64_t j = 0, n = std::min(sets, end - key); j < n; ++j) spare[j] = std::max(spare[j], ranks[key + j]);
    const int32_t floor = kth_largest(spare, sets, wanted);
    int64_t found = 0;
    for (int64_t key = p.sinks; key < end; ++key) best[found] = static_cast<int32_t>(key), found += ranks[key] >= floor;
    for (int64_t i = 0; i < found; ++i) spare[i] = ranks[best[i]];
    const int32_t least = kth_largest(spare, found, wanted);
    for (int64_t i = 0, taken = 0, ties = std::count(spare, spare + wanted, least); i < found; ++i) {
      const int32_t rank = ranks[best[i]];
      best[taken] = best[i], taken += rank > least || (rank == least && ties-- > 0);
    }
  }
  for (int64_t j = 0; j < p.sinks; ++j) scratch.chosen[j] = static_cast<int32_t>(j);
  for (int64_t j = 0; j < p.window; ++j) best[wanted + j] = static_cast<int32_t>(end + j);
}
