// Attention of a chunk to the means of blocks, to the keys that it kept and to itself, by online softmax.
//
// A column is one (query, head of the group). Scores are held as [key, column], with columns along
// the lanes, so the softmax needs no shuffles. Each block of keys is gathered once for all columns.

// Gathers keys [first, first + count) of those that the chunk sees.
TARGET void gather(const Prefill& p, const Chunk& chunk, int64_t head, const Seen& seen, int64_t first, int64_t count, const Scratch& scratch) {
  const int32_t* chosen = seen.chosen;
  for (int64_t j = 0; j < count; ++j) {
    const int64_t i = first + j - seen.means;
    const bool is_mean = i < 0;
    const Strided &k = is_mean ? p.k_means : p.k, &v = is_mean ? p.v_means : p.v;
    const char *key, *value;
    if (is_mean) {
      const int64_t row = seen.first_mean + first + j;
      key = address(p, k, 0, head, row), value = address(p, v, 0, head, row);
    } else {
      const int64_t position = i >= chunk.keep ? chunk.past + i - chunk.keep : chosen ? chosen[i] : i;
      key = key_at(p, k, chunk.sequence, head, position), value = key_at(p, v, chunk.sequence, head, position);
    }
    if (chosen && i + 12 >= 0 && i + 12 < chunk.keep) {  // kept keys lie apart, so the hardware cannot foresee them
      prefetch_row(p, p.k, p.dim, chunk.sequence, head, chosen[i + 12]);
      prefetch_row(p, p.v, p.value_dim, chunk.sequence, head, chosen[i + 12]);
    }
    read_words(p, key, k.step, scratch.keys + j * pitch(words(p.dim)));
    float* target = scratch.values + (kPairs ? j / 2 : j) * pitch(p.value_dim);
    read_row(p, value, v.step, p.value_dim, kPairs ? scratch.row : target);
    if (!kPairs) continue;
    Word *pairs = reinterpret_cast<Word*>(target), *wide = reinterpret_cast<Word*>(scratch.row);
    if (j % 2) for (int64_t d = 0, n = p.value_dim; d < n; ++d) pairs[d] |= wide[d];
    else for (int64_t d = 0, n = p.value_dim; d < n; ++d) pairs[d] = wide[d] >> 16;
  }
}

// Turns one vector of columns of products into weights, as words. Column c sees the keys before ends[c].
// Key j stands for exp(log_weights[j]) keys. Those are too small to overflow, so the peak leaves them out.
template <int kStride>
TARGET inline void weigh(const Prefill& p, float* s, int64_t keys, Ints ends, const float* log_weights, float* peak, float* mass, float* decay) {
  float scale = p.scale;
  if (const float cap = p.softcap; cap != 0 || scale <= 0 || ends[0] < keys) {
    for (int32_t j = 0; j < keys; ++j) {
      const Vec score = at(s + j * kStride) * scale;
      at(s + j * kStride) = j < ends ? (cap != 0 ? cap * tanh(score * (1 / cap)) : score) : splat(-INFINITY);
    }
    scale = 1;
  }
  if (keys % 2) at(s + keys * kStride) = splat(-INFINITY);
  Vec even = splat(-INFINITY), odd = even, sum = {};
  for (int64_t j = 0; j < keys; j += 2) even = larger(even, at(s + j * kStride)), odd = larger(odd, at(s + (j + 1) * kStride));
  const Vec top = larger(at(peak), larger(even, odd) * scale);
  for (int64_t j = 0; j < keys; j += 2) {
    even = exp(at(s + j * kStride) * scale - top + log_weights[j]);
    odd = exp(at(s + (j + 1) * kStride) * scale - top + log_weights[j + 1]);
    sum += even + odd;
    if (kPairs) at(s + j / 2 * kStride) = (Vec)(((Words)even + 0x8000) >> 16 | (((Words)odd + 0x8000) & 0xffff0000));
    else at(s + j * kStride) = even, at(s + (j + 1) * kStride) = odd;
  }
  at(decay) = exp(at(peak) - top);
  at(mass) = at(mass) * at(decay) + sum;
  at(peak) = top;
}

// Columns [first, first + count) of the chunk, in tiles of V vectors.
template <int V>
TARGET void attend(const Prefill& p, const Chunk& chunk, int64_t head, const Seen& seen, int64_t first, int64_t count, const Scratch& scratch) {
  constexpr int kTile = V * kLanes;
  const int64_t depth = words(p.dim), dim = p.value_dim, columns = round_up(count, kTile);
  alignas(64) float peak[kColumns], mass[kColumns], decay[kTile];
  alignas(64) int32_t ends[kColumns];
  for (int64_t c = 0; c < columns; ++c) {
    const int64_t column = first + std::min(c, count - 1), query = column / p.group, h = head * p.group + column % p.group;
    read_words(p, query_at(p, p.q, chunk, h, query), p.q.step, scratch.row);
    put_column(scratch.row, depth, kTile, c, scratch.q_t);
    ends[c] = static_cast<int32_t>(seen.means + chunk.keep + query + 1);
    peak[c] = p.sink_logits ? std::max(p.sink_logits[h], -3e38f) : -3e38f, mass[c] = p.sink_logits ? 1.0f : 0.0f;
  }
  std::fill(scratch.out_t, scratch.out_t + columns * dim, 0.0f);

  float* s = scratch.scores;
  for (int32_t key = 0, end = ends[columns - 1]; key < end; key += kKeys) {
    gather(p, chunk, head, seen, key, std::min(kKeys, end - key), scratch);
    float log_weights[kKeys] = {};
    if (const int64_t weighted = seen.means + chunk.keep - key; seen.log_weights && weighted > 0)
      std::copy_n(seen.log_weights + key, std::min<int64_t>(kKeys, weighted), log_weights);
    for (int64_t c = 0; c < columns; c += kTile) {
      const int64_t keys = std::min(kKeys, ends[c + kTile - 1] - key);
      if (keys <= 0) continue;
      multiply<V>({scratch.keys, pitch(depth), 1, scratch.q_t + c * depth, s, kTile, keys, depth, nullptr});
      for (int i = 0; i < kTile; i += kLanes)
        weigh<kTile>(p, s + i, keys, *reinterpret_cast<Ints*>(ends + c + i) - key, log_weights, peak + c + i, mass + c + i, decay + i);
      multiply<V>({scratch.values, 1, pitch(dim), s, scratch.out_t + c * dim, kTile, dim, words(keys), decay});
    }
  }
  for (int64_t c = 0; c < count; ++c) {
    const float *sums = scratch.out_t + c / kTile * kTile * dim + c % kTile, inverse = 1 / mass[c];
    for (int64_t d = 0; d < dim; ++d) scratch.row[d] = sums[d * kTile] * inverse;
    char* target = query_at(p, p.out, chunk, head * p.group + (first + c) % p.group, (first + c) / p.group);
    write_row(p, scratch.row, dim, target, p.out.step);
  }
}
