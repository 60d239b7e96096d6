// One tile of attention: kColumns (query, head) pairs against the keys that they see.
// Included once for each instruction set, with TARGET, kLanes and kVectors defined.
//
// Scores are held transposed, [key, column], with columns along the vector lanes. Keys and values
// are then read in place, a block may start at any key, and the softmax needs no shuffles.
// The heads of a GQA group share a tile, so that few queries straddle the causal diagonal.

// kBlock sums the products and then adds them to c. kOneByOne adds each to c, so that the result
// does not depend on how a longer sum was cut into calls.
enum Adding { kNone, kBlock, kOneByOne };

// c[rows, width] (+)= a[rows, depth] b[depth, width]. b and c have rows of `width` floats.
struct Product {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  float* c;
  int64_t rows, width, depth;
  Adding adding;
};

template <int R, int V>
TARGET inline void register_tile(const Product& g, int64_t row, int64_t column) {
  const int64_t a_row = g.a_row, a_step = g.a_step, width = g.width;
  const float *a = g.a + row * a_row, *b = g.b + column;
  float* c = g.c + row * width + column;
  Vec sum[R][V] = {};
  if (g.adding == kOneByOne) {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < V; ++j) sum[r][j] = at(c + r * width + j * kLanes);
    }
  }
  for (int64_t i = g.depth; i > 0; --i, a += a_step, b += width) {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < V; ++j) sum[r][j] += a[r * a_row] * reinterpret_cast<const Vec*>(b)[j];
    }
  }
  const bool add = g.adding == kBlock;
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
    for (int j = 0; j < V; ++j) {
      float* target = c + r * width + j * kLanes;
      at(target) = add ? at(target) + sum[r][j] : sum[r][j];
    }
  }
}

template <int V>
TARGET inline void panel(const Product& g, int64_t column) {
  int64_t row = 0;
  for (; row + kRows <= g.rows; row += kRows) register_tile<kRows, V>(g, row, column);
  for (; row + 4 <= g.rows; row += 4) register_tile<4, V>(g, row, column);
  for (; row + 2 <= g.rows; row += 2) register_tile<2, V>(g, row, column);
  if (row < g.rows) register_tile<1, V>(g, row, column);
}

TARGET void multiply(const Product& g) {
  int64_t column = 0;
  for (; column + kVectors * kLanes <= g.width; column += kVectors * kLanes)
    panel<kVectors>(g, column);
  for (; column + 2 * kLanes <= g.width; column += 2 * kLanes) panel<2>(g, column);
  if (column < g.width) panel<1>(g, column);
}

// The columns of one tile. Those past the last query are zero and see no key.
struct Tile {
  const Problem& p;
  int count;
  int64_t slot[kColumns];  // the column's row in q, out and lse
  int32_t query[kColumns] = {}, lo[kColumns] = {}, hi[kColumns] = {};
  int64_t key, keys, stop;  // the block of keys that is being visited, and where the last one ends

  TARGET Tile(const Problem& problem, int64_t head, int64_t tile) : p(problem) {
    count = static_cast<int>(std::min<int64_t>(kColumns, p.queries * p.group - tile * kColumns));
    for (int c = 0; c < count; ++c) {
      const int64_t column = tile * kColumns + c;
      query[c] = static_cast<int32_t>(column / p.group);
      slot[c] = (column / p.group * p.kv_heads + head) * p.group + column % p.group;
    }
  }

  // Starts a walk over the first set of bounds, or the second.
  TARGET void walk(int which) {
    key = p.keys, keys = stop = 0;
    for (int c = 0; c < count; ++c) {
      lo[c] = p.bounds[2 * which * p.queries + query[c]];
      hi[c] = p.bounds[(2 * which + 1) * p.queries + query[c]];
      key = std::min<int64_t>(key, lo[c]), stop = std::max<int64_t>(stop, hi[c]);
    }
  }

  // Moves to the next block of at most kKeys keys, past the branches that end before this tile.
  TARGET bool next() {
    for (key += keys; key < stop && p.ends[key] <= query[0];) ++key;
    for (keys = std::min<int64_t>(kKeys, stop - key); keys > 0 && p.ends[key + keys - 1] <= query[0];) --keys;
    return keys > 0;
  }

  TARGET Ints sees(int c, int64_t key) const {
    const int32_t j = static_cast<int32_t>(key);
    const Ints within = (*reinterpret_cast<const Ints*>(lo + c) <= j) & (*reinterpret_cast<const Ints*>(hi + c) > j);
    return within & (*reinterpret_cast<const Ints*>(query + c) < p.ends[key]);
  }

  // Copies factor * source into rows [column, dim] and columns [dim, column].
  TARGET void load(const float* source, float factor, float* rows, float* columns) const {
    for (int c = 0; c < count; ++c)
      for (int64_t d = 0; d < p.dim; ++d) rows[c * p.dim + d] = factor * source[slot[c] * p.dim + d];
    std::fill(rows + count * p.dim, rows + kColumns * p.dim, 0.0f);
    for (int64_t d = 0; d < p.dim; ++d)
      for (int c = 0; c < kColumns; ++c) columns[d * kColumns + c] = rows[c * p.dim + d];
  }

  TARGET void store(const float* columns, int c, float factor, float* target) const {
    for (int64_t d = 0; d < p.dim; ++d) target[slot[c] * p.dim + d] = factor * columns[d * kColumns + c];
  }
};

// out = softmax(scale q k^T) v and its log-sum-exp, by online softmax. No key seen: 0 and -inf.
//
// A query's result is the same, bit for bit, wherever its keys lie among other ones. The running
// peak is a power of two, so rescaling rounds nothing, and the keys are added one by one.
TARGET void forward(const Problem& p, int64_t head, int64_t index, float* scratch) {
  const int64_t dim = p.dim, size = dim * kColumns;
  const float softcap = p.softcap;
  float *q_t = scratch, *out_t = q_t + size, *s = out_t + size;
  float peak[kColumns], mass[kColumns] = {};  // the sums are divided by 2^peak
  Tile tile(p, head, index);
  tile.load(p.q, p.scale, out_t, q_t);
  std::fill(out_t, out_t + size, 0.0f);
  std::fill(peak, peak + kColumns, -3e38f);

  for (tile.walk(0); tile.next();) {
    const int64_t key = tile.key, keys = tile.keys, offset = (head * p.keys + key) * dim;
    multiply({p.k + offset, dim, 1, q_t, s, keys, kColumns, dim, kNone});
    for (int c = 0; c < kColumns; c += kLanes) {
      Vec top = splat(-INFINITY);
      for (int64_t j = 0; j < keys; ++j) {
        Vec score = at(s + j * kColumns + c);
        if (softcap != 0) score = softcap * tanh(score * (1 / softcap));
        score = tile.sees(c, key + j) ? score : splat(-INFINITY);
        top = score > top ? score : top;
        at(s + j * kColumns + c) = score;
      }
      const Vec new_peak = larger(exponent_of_exp(top), at(peak + c)), decay = power_of_two(at(peak + c) - new_peak);
      Vec sum = at(mass + c) * decay;
      for (float* score = s + c; score < s + keys * kColumns; score += kColumns)
        sum += at(score) = scaled_exp(at(score), new_peak);
      at(peak + c) = new_peak;
      at(mass + c) = sum;
      for (int64_t d = 0; d < dim; ++d) at(out_t + d * kColumns + c) *= decay;
    }
    multiply({p.v + offset, 1, dim, s, out_t, dim, kColumns, keys, kOneByOne});
  }
  for (int c = 0; c < tile.count; ++c) {
    tile.store(out_t, c, mass[c] == 0 ? 0.0f : 1 / mass[c], p.out);
    p.lse[tile.slot[c]] = static_cast<float>(peak[c] * M_LN2 + std::log(mass[c]));
  }
}

// P = exp(S - lse) and dS = P (dO v^T - dO.O). Kept keys (the first bounds) take five products,
// for dq, dk and dv; dropped keys (the second) take three, for dq alone.
TARGET void backward(const Problem& p, int64_t head, int64_t index, float* dk, float* dv, float* scratch) {
  const int64_t dim = p.dim, size = dim * kColumns;
  const float softcap = p.softcap;
  float *q = scratch, *q_t = q + size, *dout = q_t + size, *dout_t = dout + size, *dq_t = dout_t + size;
  float *s = dq_t + size, *ds = s + kKeys * kColumns;
  float lse[kColumns] = {}, delta[kColumns] = {};
  Tile tile(p, head, index);
  tile.load(p.q, p.scale, q, q_t);
  tile.load(p.dout, 1.0f, dout, dout_t);
  std::fill(dq_t, dq_t + size, 0.0f);
  for (int c = 0; c < tile.count; ++c) {
    Vec dot = {};
    for (int64_t d = 0; d < dim; d += kLanes) dot += at(dout + c * dim + d) * at(p.out + tile.slot[c] * dim + d);
    for (int lane = 0; lane < kLanes; ++lane) delta[c] += dot[lane];
    lse[c] = p.lse[tile.slot[c]];
  }

  for (int dropped = 0; dropped <= (p.kept < p.keys); ++dropped) {
    for (tile.walk(dropped); tile.next();) {
      const int64_t key = tile.key, keys = tile.keys, offset = (head * p.keys + key) * dim;
      multiply({p.k + offset, dim, 1, q_t, s, keys, kColumns, dim, kNone});
      multiply({p.v + offset, dim, 1, dout_t, ds, keys, kColumns, dim, kNone});
      for (int64_t j = 0; j < keys; ++j) {
        for (int c = 0; c < kColumns; c += kLanes) {
          Vec score = at(s + j * kColumns + c), slope = at(ds + j * kColumns + c) - at(delta + c);
          if (softcap != 0) {
            const Vec squashed = tanh(score * (1 / softcap));
            score = softcap * squashed;
            slope *= 1.0f - squashed * squashed;
          }
          const Vec probability = tile.sees(c, key + j) ? exp(score - at(lse + c)) : Vec{};
          at(s + j * kColumns + c) = probability;
          at(ds + j * kColumns + c) = probability * slope;
        }
      }
      multiply({p.k + offset, 1, dim, ds, dq_t, dim, kColumns, keys, kBlock});
      if (dropped) continue;
      multiply({ds, kColumns, 1, q, dk + key * dim, keys, dim, kColumns, kBlock});
      multiply({s, kColumns, 1, dout, dv + key * dim, keys, dim, kColumns, kBlock});
    }
  }
  for (int c = 0; c < tile.count; ++c) tile.store(dq_t, c, p.scale, p.dq);
}
