// Outliers, the scale search and the codes. Each lane works on a block of its own, so no sum crosses lanes.

TARGET inline Vec magnitude(Vec x) { return (Vec)((Words)x & 0x7fffffff); }
TARGET inline Vec over(Vec x, Vec y) { return y == 0 ? Vec{} : x / y; }

TARGET inline Vec stored(Vec scale, float largest) {
  return (Vec)(bf16_bits(larger(-larger(-scale, splat(-largest)), splat(-largest))) << 16);
}

// values[i], for the i at which x lies above bounds[i - 1] and not above bounds[i].
TARGET inline Vec nearest(Vec x, const float* bounds, const float* values) {
#if defined(NATIVE_512)
  if (kLanes == 16) {
    const Words table = load(bounds), results = load(values);
    Words i{};
#pragma GCC unroll 4
    for (uint32_t step = 8; step; step /= 2) i = x > (Vec)permute(table, i + (step - 1)) ? i + step : i;
    return (Vec)permute(results, i);
  }
#endif
  Vec found = splat(values[0]);
#pragma GCC unroll 15
  for (int i = 0; i < 15; ++i) found = x > bounds[i] ? splat(values[i + 1]) : found;
  return found;
}

struct alignas(64) Blocks {
  Vec w[kLargestBlock], importance[kLargestBlock], x[kLargestBlock], chosen[kLargestBlock];
  Vec count, threshold;
  int64_t starts[kLanes];  // in the weight
};

TARGET inline void read_blocks(const Quantizing& p, int64_t first, int64_t last, Blocks& b) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t index = std::min(first + lane, last - 1), column = index % p.blocks * p.block;
    const int64_t count = std::min(p.block, p.columns - column), start = index / p.blocks * p.columns + column;
    b.starts[lane] = start, b.count[lane] = count, b.threshold[lane] = count < p.block ? p.last_threshold : p.threshold;
    float *w = reinterpret_cast<float*>(b.w) + lane, *importance = reinterpret_cast<float*>(b.importance) + lane;
    for (int64_t i = 0; i < p.block; ++i) {
      w[i * kLanes] = i < count ? read(p.weight, start + i, p.dtype) : 0;
      importance[i * kLanes] = i < count ? p.importance[column + i] : 0;
    }
  }
}

TARGET inline void take_outliers(const Quantizing& p, Blocks& b) {
  Vec top{}, mean{}, squares{}, found{};
  for (int64_t i = 0; i < p.block; ++i) top = larger(top, magnitude(b.w[i]));
  for (int64_t i = 0; i < p.block; ++i) mean += b.x[i] = over(b.w[i], top);
  mean /= b.count;
  for (int64_t i = 0; i < p.block; ++i) squares += splat(i) < b.count ? (b.x[i] - mean) * (b.x[i] - mean) : Vec{};
  Vec bound = squares / larger(b.count - 1, splat(1));
  for (int lane = 0; lane < kLanes; ++lane) bound[lane] = std::sqrt(bound[lane]) * b.threshold[lane];
  for (int64_t i = 0; i < p.block; ++i) found += magnitude(b.x[i]) > bound ? splat(1) : Vec{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int64_t i = 0; i < p.block && found[lane] && 8 * found[lane] <= b.count[lane]; ++i) {
      if (std::abs(b.x[i][lane]) > bound[lane]) b.w[i][lane] = 0, p.outliers[b.starts[lane] + i] = 1;
    }
  }
}

TARGET inline Vec search(const Quantizing& p, const float* bounds, Blocks& b) {
  Vec high{}, low{}, best{}, least = splat(INFINITY);
  for (int64_t i = 0; i < p.block; ++i) high = larger(high, b.w[i]), low = -larger(-low, -b.w[i]);
  const Vec peak = stored(high >= -low ? high : p.keeps_sign ? low : -low, p.largest);
  for (int64_t i = 0; i < p.block; ++i) b.x[i] = over(b.w[i], peak);
  for (int64_t candidate = -1; candidate < p.factor_count; ++candidate) {  // -1: the plain scale
    const float inverse = candidate < 0 ? 1 : 1 / p.factors[candidate];
    Vec along{}, length{}, error{};
    for (int64_t i = 0; i < p.block; ++i) {
      const Vec chosen = b.chosen[i] = nearest(b.x[i] * inverse, bounds, p.levels), weighted = b.importance[i] * chosen;
      along += weighted * b.x[i], length += weighted * chosen;
    }
    const Vec scale = candidate < 0 ? peak : stored(over(along, length) * peak, p.largest), fit = over(scale, peak);
    for (int64_t i = 0; i < p.block; ++i) {
      const Vec miss = b.x[i] - fit * b.chosen[i];
      error += b.importance[i] * (p.absolute ? magnitude(miss) : miss * miss);
    }
    best = error < least ? scale : best, least = error < least ? error : least;
  }
  return best;
}

// Blocks [first, last), counted through all rows.
TARGET inline void quantize(const Quantizing& p, int64_t first, int64_t last) {
  float bounds[16] = {}, codes[16];
  for (int i = 0; i < 15; ++i) bounds[i] = (p.levels[i] + p.levels[i + 1]) / 2;
  for (int i = 0; i < 16; ++i) codes[i] = i;
  Blocks b;
  for (; first < last; first += kLanes) {
    read_blocks(p, first, last, b);
    take_outliers(p, b);
    const Vec scale = search(p, bounds, b);
    for (int64_t i = 0; i < p.block; ++i) b.chosen[i] = nearest(over(b.w[i], scale), bounds, codes);
    for (int64_t i = 0; i < p.block / 2; ++i) b.x[i] = b.chosen[2 * i] + 16 * b.chosen[2 * i + 1];
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, last - first); ++lane) {
      uint8_t* target = p.codes + (first + lane) * (p.block / 2);
      for (int64_t i = 0; i < p.block / 2; ++i) target[i] = b.x[i][lane];
      p.scales[first + lane] = to_bf16(scale[lane]);
    }
  }
}
