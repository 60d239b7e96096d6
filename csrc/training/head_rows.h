// One row of a tile of logits. Included once for each instruction set; uint16_t stands for bf16.

typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// The first `count` lanes. Whole vectors take the branch with a constant size, which is one move.
TARGET inline void copy_lanes(void* to, const void* from, int64_t count, int bytes) {
  if (count >= kLanes) std::memcpy(to, from, kLanes * bytes);
  else std::memcpy(to, from, count * bytes);
}

TARGET inline Vec load(const float* p, int64_t count) {
  Vec x = {};
  copy_lanes(&x, p, count, 4);
  return x;
}

TARGET inline Vec load(const uint16_t* p, int64_t count) {
  Halves x = {};
  copy_lanes(&x, p, count, 2);
  return (Vec)(__builtin_convertvector(x, Words) << 16);
}

TARGET inline void store(float* p, Vec x, int64_t count) { copy_lanes(p, &x, count, 4); }

TARGET inline void store(uint16_t* p, Vec x, int64_t count) {
  const Words bits = (Words)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Halves rounded = __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves);
  copy_lanes(p, &rounded, count, 2);
}

TARGET inline Ints lane_numbers() {
  Ints lanes = {};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// The transformed logits from `p` on: -inf past the row's end.
template <typename T>
TARGET inline Vec logits(const T* p, int64_t count, float scale, float cap) {
  Vec x = load(p, count) * scale;
  if (cap != 0) x = cap * tanh(x);
  return count >= kLanes ? x : lane_numbers() < static_cast<int32_t>(count) ? x : splat(-INFINITY);
}

template <typename T>
TARGET void statistics(const LogitTile& t, int64_t row) {
  const int64_t columns = t.columns, target = t.targets[row];
  const float scale = t.scale, cap = t.cap;
  const T* z = static_cast<const T*>(t.z) + row * columns;
  Vec peaks = splat(-3e38f), masses = {}, moments = {};
  for (int64_t j = 0; j < columns; j += kLanes) {
    const Vec x = logits(z + j, columns - j, scale, cap);
    peaks = x > peaks ? x : peaks;
  }
  float peak = peaks[0], mass = 0, moment = 0;
  for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  for (int64_t j = 0; j < columns; j += kLanes) {
    const Vec x = logits(z + j, columns - j, scale, cap), p = exp(x - peak);
    masses += p;
    moments += p == 0 ? p : p * x;
  }
  for (int lane = 0; lane < kLanes; ++lane) mass += masses[lane], moment += moments[lane];
  t.statistics[row] = peak + std::log(mass);
  t.statistics[t.rows + row] = 0 <= target && target < columns ? logits(z + target, 1, scale, cap)[0] : 0;
  t.statistics[2 * t.rows + row] = mass == 0 ? 0 : moment / mass;
}

template <typename T>
TARGET void gradient(const LogitTile& t, int64_t row) {
  const int64_t columns = t.columns;
  const int32_t target = static_cast<int32_t>(std::clamp<int64_t>(t.targets[row], -1, columns));
  const float scale = t.scale, cap = t.cap, lse = t.lse[row], weight = t.weight[row] * scale;
  const Ints lanes = lane_numbers();
  T* z = static_cast<T*>(t.z) + row * columns;
  for (int64_t j = 0; j < columns; j += kLanes) {
    Vec x = load(z + j, columns - j) * scale, slope = splat(weight);
    if (cap != 0) {
      x = tanh(x);
      slope *= cap * (1.0f - x * x);
      x *= cap;
    }
    const Vec p = exp(x - lse);
    store(z + j, (lanes == target - static_cast<int32_t>(j) ? p - 1.0f : p) * slope, columns - j);
  }
}
