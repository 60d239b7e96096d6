// Gives the dropped keys their share of the softmax, as `sample` and `select` in the reference.

TARGET void average_rows(const Prefill& p, const Strided& x, int64_t dim, int64_t sequence, int64_t head, int64_t block, char* target, const Scratch& scratch) {
  float *__restrict sums = scratch.keys, *row = scratch.row;
  std::fill_n(sums, dim, 0.0f);
  for (int64_t key = block * p.block, end = key + p.block; key < end; ++key) {
    if (key + 8 < end) prefetch_row(p, x, dim, sequence, head, key + 8);
    read_row(p, key_at(p, x, sequence, head, key), x.step, dim, row);
    for (int64_t d = 0; d < dim; ++d) sums[d] += row[d];
  }
  for (int64_t d = 0; d < dim; ++d) sums[d] /= p.block;
  write_row(p, sums, dim, target, 1);
}

// Fills one row of k_means and v_means.
TARGET void average_block(const Prefill& p, int64_t sequence, int64_t head, int64_t block, int64_t row, const Scratch& scratch) {
  average_rows(p, p.k, p.dim, sequence, head, block, address(p, p.k_means, 0, head, row), scratch);
  average_rows(p, p.v, p.value_dim, sequence, head, block, address(p, p.v_means, 0, head, row), scratch);
}

TARGET inline float largest_draw(const Prefill& p) { return std::log(static_cast<float>(p.most_weight)); }

// Turns the ranks of scores into those of priorities.
TARGET void add_draws(const Prefill& p, const Chunk& chunk, int32_t* __restrict ranks) {
  const float largest = largest_draw(p);
  for (int64_t key = p.sinks, end = chunk.past - p.window; key < end;) {
    const int64_t entry = (key - chunk.past) & (kDraws - 1), n = std::min(end - key, kDraws - entry);
    const float* __restrict draws = all_draws() + entry;
#pragma omp simd
    for (int64_t j = 0; j < n; ++j) ranks[key + j] = rank_of(float_of(ranks[key + j]) + (draws[j] < largest ? draws[j] : largest));
    key += n;
  }
}

// The log of how many keys each kept key stands for.
TARGET void weigh_kept(const Prefill& p, const Chunk& chunk, const int32_t* ranks, const int32_t* chosen, float* log_weights) {
  const float largest = largest_draw(p), *draws = all_draws();
  const int64_t end = chunk.keep - p.window;
  int32_t bar = INT32_MAX;
  for (int64_t i = p.sinks; i < end; ++i) bar = std::min(bar, ranks[chosen[i]]);
  std::fill_n(log_weights, chunk.keep, 0.0f);
  for (int64_t i = p.sinks; i < end; ++i) {
    const float draw = std::min(draws[(chosen[i] - chunk.past) & (kDraws - 1)], largest);
    const float below = float_of(bar) - float_of(ranks[chosen[i]]) + draw;
    log_weights[i] = below > 0 ? below : 0;
  }
}

// The log of how many keys each block's mean stands for. The keys after the last whole block count towards it.
TARGET void weigh_means(const Prefill& p, const Chunk& chunk, int64_t blocks, const int32_t* chosen, const float* of_kept, float* log_weights) {
  for (int64_t block = 0, i = 0; block < blocks; ++block) {
    const int64_t end = block + 1 < blocks ? (block + 1) * p.block : chunk.past;
    double left = end - block * p.block;
    for (; i < chunk.keep && chosen[i] < end; ++i) left -= of_kept[i] > 0 ? std::exp(of_kept[i]) : 1;
    log_weights[block] = std::log(std::max<float>(left, kTiny));
  }
}

// What a chunk sees, from the ranks of its keys' scores.
TARGET Seen select(const Prefill& p, const Chunk& chunk, int32_t* ranks, int64_t first_mean, const Scratch& scratch) {
  if (p.most_weight == 1) {
    choose_keys(p, chunk, ranks, scratch);
    return {scratch.chosen};
  }
  const int64_t blocks = blocks_of(p, chunk);
  if (chunk.keep > p.sinks + p.window) add_draws(p, chunk, ranks);
  choose_keys(p, chunk, ranks, scratch);
  weigh_kept(p, chunk, ranks, scratch.chosen, scratch.log_weights + blocks);
  weigh_means(p, chunk, blocks, scratch.chosen, scratch.log_weights + blocks, scratch.log_weights);
  return {scratch.chosen, scratch.log_weights, blocks, first_mean};
}
