// y = x W^T + bias, straight from the codes. Sums are in fp32, and so are the levels unless kPairs.

TARGET inline int64_t groups_of(const Matrix& w) { return (w.blocks * w.block + kGroup - 1) / kGroup; }

// A group of a row of x, times its column scales.
TARGET inline void read_group(const Linear& p, int64_t row, int64_t g, float* x) {
  const int64_t start = row * p.w.columns + g * kGroup, n = std::min(kGroup, p.w.columns - g * kGroup);
  if (p.dtype == kBfloat16) for (int64_t i = 0; i < n; ++i) x[i] = read(p.x, start + i, kBfloat16);
  else if (p.dtype == kFloat32) for (int64_t i = 0; i < n; ++i) x[i] = read(p.x, start + i, kFloat32);
  else for (int64_t i = 0; i < n; ++i) x[i] = read(p.x, start + i, kFloat16);
  if (p.w.column_scales) for (int64_t i = 0; i < n; ++i) x[i] *= from_bf16(p.w.column_scales[g * kGroup + i]);
}

// Puts a row of x into the scratch: [tile, group, row of the tile, step, lane], with zeros past its end.
TARGET void arrange(const Linear& p, int64_t row) {
  const int64_t groups = groups_of(p.w), first = row / kTile * kTile, tile = std::min(kTile, p.count - first);
  Word* target = reinterpret_cast<Word*>(p.scratch) + (first * groups + row - first) * kSteps * kLanes;
  for (int64_t g = 0; g < groups; ++g, target += tile * kSteps * kLanes) {
    float values[kGroup] = {};
    read_group(p, row, g, values);
    uint32_t x[kGroup];
    for (int64_t i = 0; i < kGroup; ++i) x[i] = kPairs ? uint32_t{to_bf16(values[i])} << 16 : bits_as<uint32_t>(values[i]);
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
      for (int i = 0; i < kSteps; ++i) {
        target[i * kLanes + lane] = kPairs ? x[8 * lane + i] >> 16 | x[8 * lane + i + 4] : x[8 * lane + i];
      }
    }
  }
}

// A row's last group may run on into the next row. There x is zero.
struct Panel {
  const uint8_t* codes;
  const float* scales;
  int64_t first, rows;
  const uint8_t* next;  // the codes to prefetch
};

TARGET inline float total(Vec v) {
#pragma GCC unroll 4
  for (uint32_t width = kLanes / 2; width; width /= 2) v += (Vec)permute((Words)v, lane_numbers() ^ width);
  return v[0];
}

template <int M>
constexpr int64_t kStretch = 16384 / (M * kSteps * sizeof(Words));  // groups, for 16 KiB of x, which stay in L1

// Rows [first, first + M) of x. The scale multiplies a lane's sum over 8 weights, which lie in one block.
template <int M>
TARGET void sum_tile(const Linear& p, const Decoder<>& given, const Panel& panel, int64_t first, Vec (*sums)[kTile]) {
  const Decoder<> decoder = given;
  const int64_t groups = groups_of(p.w), blocks = p.w.blocks, shift = __builtin_ctzll(p.w.block);
  const Words* arranged = reinterpret_cast<const Words*>(p.scratch) + first * groups * kSteps;
  const Words block_of_lane = lane_numbers() * 8 >> static_cast<uint32_t>(shift);
  const uint8_t* next = panel.next;
  for (int64_t start = 0; start < groups; start += kStretch<M>) {
    const int64_t end = std::min(start + kStretch<M>, groups);
    for (int64_t row = 0; row < panel.rows; ++row) {
      const uint8_t* codes = panel.codes + (row * blocks << (shift - 1));
      const float* scales = panel.scales + row * blocks;
      Vec sum[M];
#pragma GCC unroll 8
      for (int m = 0; m < M; ++m) sum[m] = start ? sums[row][m] : Vec{};
      for (int64_t g = start; g < end; ++g, next += sizeof(Words)) {
        __builtin_prefetch(next, 0, 2);
        const Words* x = arranged + g * M * kSteps;
        alignas(64) Words levels[kSteps];
        decoder.decode(load(codes + g * sizeof(Words)), levels);
        const Vec scale = (Vec)permute(load(scales + (g * kGroup >> shift)), block_of_lane);
        Vec part[M] = {};
#pragma GCC unroll 8
        for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 8
          for (int m = 0; m < M; ++m) part[m] = multiply_add(part[m], levels[i], x[m * kSteps + i]);
        }
#pragma GCC unroll 8
        for (int m = 0; m < M; ++m) sum[m] += part[m] * scale;
      }
#pragma GCC unroll 8
      for (int m = 0; m < M; ++m) sums[row][m] = sum[m];
    }
  }
}

// The same with kPairs, where a group has at most two blocks. Their scales go into the table, which spares a product
// for each row of x, and frees registers for a second row of weights. x is then loaded half as often.
template <int M>
TARGET void sum_scaled_tile(const Linear& p, const Panel& panel, int64_t first, Vec (*sums)[kTile]) {
  const int64_t groups = groups_of(p.w), blocks = p.w.blocks, shift = __builtin_ctzll(p.w.block);
  const Words half_of_lane = (lane_numbers() >> 3) * 0x00100010;
  const Vec levels = load<Vec>(p.w.levels);
  const uint8_t* next = panel.next;
  for (int64_t start = 0; start < groups; start += kStretch<M>) {
    const int64_t end = std::min(start + kStretch<M>, groups);
    for (int64_t row = 0; row < panel.rows; row += 2) {
      const int64_t offsets[] = {row * blocks, std::min(row + 1, panel.rows - 1) * blocks};
      const Words* x = reinterpret_cast<const Words*>(p.scratch) + (first * groups + start * M) * kSteps;
      Vec sum[M][2];
#pragma GCC unroll 16
      for (int j = 0; j < 2 * M; ++j) sum[j / 2][j % 2] = start ? sums[row + j % 2][j / 2] : Vec{};
      for (int64_t g = start; g < end; ++g, x += M * kSteps) {
        Words codes[2], table[2];
#pragma GCC unroll 2
        for (int r = 0; r < 2; ++r, next += sizeof(Words)) {
          __builtin_prefetch(next, 0, 2);
          const float* scales = panel.scales + offsets[r];
          codes[r] = load(panel.codes + (offsets[r] << (shift - 1)) + g * sizeof(Words));
          table[r] = table_of_halves(levels * scales[g * kGroup >> shift], levels * scales[(g * kGroup + 64) >> shift]);
        }
#pragma GCC unroll 4
        for (int i = 0; i < kSteps; ++i) {
          Words weights[2];
#pragma GCC unroll 2
          for (int r = 0; r < 2; ++r) {
            weights[r] = lookup_pairs(table[r], (codes[r] >> 4 * i & 0x000f000f) | half_of_lane);
          }
#pragma GCC unroll 16
          for (int j = 0; j < 2 * M; ++j) {
            sum[j / 2][j % 2] = multiply_add(sum[j / 2][j % 2], weights[j % 2], x[j / 2 * kSteps + i]);
          }
        }
      }
#pragma GCC unroll 16
      for (int j = 0; j < 2 * M; ++j) sums[row + j % 2][j / 2] = sum[j / 2][j % 2];
    }
  }
}

// Adds the outliers and the bias, and writes y.
template <int M>
TARGET void finish_tile(const Linear& p, const Panel& panel, int64_t first, Vec (*sums)[kTile]) {
  float y[M][kPanel];
  for (int64_t row = 0; row < panel.rows; ++row) {
    const float bias = p.bias ? read(p.bias, panel.first + row, p.dtype) : 0;
    for (int m = 0; m < M; ++m) y[m][row] = total(sums[row][m]) + bias;
  }
  for (int64_t row = 0; row < panel.rows; ++row) {
    for_outliers(p.w, panel.first + row, [&](int64_t column, float value) {
      if (p.w.column_scales) value *= from_bf16(p.w.column_scales[column]);
      for (int m = 0; m < M; ++m) y[m][row] += value * read(p.x, (first + m) * p.w.columns + column, p.dtype);
    });
  }
  for (int m = 0; m < M; ++m) write_all(p.y, (first + m) * p.w.rows + panel.first, p.dtype, y[m], panel.rows);
}

template <int M>
TARGET void multiply_tile(const Linear& p, const Decoder<>& decoder, const Panel& panel, int64_t first,
                          Vec (*sums)[kTile]) {
  constexpr bool kScaled = kPairs && M > 2;  // fewer rows gain nothing
  if (!kScaled || p.w.block < 64) sum_tile<M>(p, decoder, panel, first, sums);
  else if constexpr (kScaled) sum_scaled_tile<M>(p, panel, first, sums);
  finish_tile<M>(p, panel, first, sums);
}

// A panel has about one outlier a row. They come from memory while its codes are multiplied.
TARGET inline void prefetch_outliers(const Matrix& w, int64_t first) {
  const int64_t start = std::clamp<int64_t>(w.outlier_starts[first], 0, w.outliers);
  __builtin_prefetch(w.outlier_starts + first + 2 * kPanel);
  for (int64_t i = start; i < start + 3 * kPanel; i += 16) {
    __builtin_prefetch(w.outlier_columns + i);
    __builtin_prefetch(w.outlier_values + i);
  }
}

using Tile = decltype(&multiply_tile<1>);

// Rows [first, last) of the weights. `tiles` has a function for each number of rows of x.
TARGET void in_panels(const Linear& p, int64_t first, int64_t last, float* scratch, const Tile* tiles) {
  const Matrix& w = p.w;
  const Decoder<> decoder(w.levels);
  const int64_t bytes = w.blocks * w.block / 2;
  alignas(64) Vec sums[kPanel][kTile];
  for (; first < last; first += kPanel) {
    const int64_t rows = std::min(kPanel, last - first), count = rows * w.blocks;
    const uint16_t* scales = w.scales + first * w.blocks;
    for (int64_t i = 0; i < count; i += 32) __builtin_prefetch(scales + count + i, 0, 2);
    prefetch_outliers(w, first);
    for (int64_t i = 0; i < count; ++i) scratch[i] = from_bf16(scales[i]);
    std::fill_n(scratch + count, 32, 0.0f);
    Panel panel{w.codes + first * bytes, scratch, first, rows, w.codes + (first + rows) * bytes};
    if ((w.rows - first - rows) * bytes < kGroup / 2 && bytes % (kGroup / 2)) {  // nothing follows to run on into
      uint8_t* copy = reinterpret_cast<uint8_t*>(scratch + floats_of_scales(w));
      std::fill_n(std::copy_n(panel.codes, rows * bytes, copy), kGroup / 2, 0);
      panel.codes = copy;
    }
    for (int64_t m = 0; m < p.count; m += kTile) tiles[std::min(kTile, p.count - m) - 1](p, decoder, panel, m, sums);
  }
}

TARGET void multiply(const Linear& p, int64_t first, int64_t last, float* scratch) {
  static constexpr Tile tiles[kTile] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>, multiply_tile<4>,
                                        multiply_tile<5>, multiply_tile<6>, multiply_tile<7>, multiply_tile<8>};
  in_panels(p, first, last, scratch, tiles);
}
