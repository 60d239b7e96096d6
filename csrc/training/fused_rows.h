// One row of a fused kernel. Included once for each instruction set.

// Abramowitz and Stegun, 7.1.26: within 1.5e-7.
TARGET inline Vec erf(Vec x) {
  const Vec size = x < 0.0f ? -x : x, t = 1.0f / (1.0f + 0.3275911f * size);
  const Vec sum = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec y = 1.0f - sum * exp(-x * x);
  return x < 0.0f ? -y : y;
}

TARGET inline Vec root(Vec x) {
#if defined(__x86_64__)  // std::sqrt sets errno, which keeps a loop from being vectorised
  for (int lane = 0; lane < kLanes; lane += 4) {
    float* four = reinterpret_cast<float*>(&x) + lane;
    _mm_storeu_ps(four, _mm_sqrt_ps(_mm_loadu_ps(four)));
  }
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
#endif
  return x;
}

#define EACH(count, statement) \
  for (int64_t j = 0; j < (count); ++j) statement

TARGET inline void load(float* __restrict to, const void* from, int64_t start, int64_t count, int64_t dtype) {
  const uint16_t* halves = static_cast<const uint16_t*>(from);
  if (dtype == kFloat32) EACH(count, to[j] = static_cast<const float*>(from)[start + j]);
  else if (dtype == kBfloat16) EACH(count, to[j] = from_bf16(halves[start + j]));
  else if (dtype == kFloat16) EACH(count, to[j] = from_fp16(halves[start + j]));
  else EACH(count, to[j] = static_cast<const uint8_t*>(from)[start + j]);
}

TARGET inline void store(void* to, int64_t start, const float* __restrict from, int64_t count, int64_t dtype) {
  uint16_t* halves = static_cast<uint16_t*>(to);
  if (dtype == kFloat32) EACH(count, static_cast<float*>(to)[start + j] = from[j]);
  else if (dtype == kBfloat16) EACH(count, halves[start + j] = to_bf16(from[j]));
  else if (dtype == kFloat16) EACH(count, halves[start + j] = to_fp16(from[j]));
  else EACH(count, static_cast<uint8_t*>(to)[start + j] = from[j] != 0);
}

TARGET inline float total(float* x, int64_t count) {
  Vec sums = {};
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) sums += at(x + done);
  float sum = 0;
  EACH(kLanes, sum += sums[j]);
  EACH(count - done, sum += x[done + j]);
  return sum;
}

TARGET void run(const Fused& kernel, const Launch& launch, int64_t row, float* registers) {
  const int64_t width = kernel.width, whole = padded(width);
  for (const Instruction* i = kernel.instructions; i < kernel.instructions + kernel.count; ++i) {
    float *out = registers + i->target.number * whole, *a = registers + i->a.number * whole;
    float *b = registers + i->b.number * whole, *c = registers + i->c.number * whole;
    const int64_t length = i->target.mask ? whole : kWidest, ma = i->a.mask, mb = i->b.mask, mc = i->c.mask;
#define VECTORS(value)                                                                          \
  for (int64_t j = 0; j < length; j += kLanes) {                                                \
    [[maybe_unused]] const Vec x = at(a + (j & ma)), y = at(b + (j & mb)), z = at(c + (j & mc)); \
    at(out + j) = value;                                                                        \
  }                                                                                             \
  break
    switch (i->code) {
      case kLoad:
      case kStore: {
        void* memory = reinterpret_cast<void*>(launch.words[i->pointer]);
        const int64_t first = (i->period < 0 ? row : launch.index[row] % launch.words[i->period]) * i->row_stride;
        const int64_t runs = i->code == kLoad && !i->target.mask ? 1 : width / i->size;
        if (i->code == kStore && !ma) std::fill(a + 1, a + width, a[0]);
        for (int64_t r = 0; r < runs; ++r) {
          const int64_t start = first + i->table[2 * r] + launch.n * i->table[2 * r + 1];
          if (i->code == kLoad) load(out + r * i->size, memory, start, i->size, i->dtype);
          else store(memory, start, a + r * i->size, i->size, i->dtype);
        }
        if (i->code == kLoad && !i->target.mask) std::fill(out + 1, out + kWidest, out[0]);
        break;
      }
      case kConstant: VECTORS(splat(static_cast<float>(i->constant)));
      case kWithin: EACH(width, out[j] = static_cast<int32_t>(i->table[j])); break;
      case kAdd: VECTORS(x + y);
      case kSub: VECTORS(x - y);
      case kMul: VECTORS(x * y);
      case kDiv: VECTORS(x / y);
      case kSqrt: VECTORS(root(x));
      case kRsqrt: VECTORS(1.0f / root(x));
      case kExp: VECTORS(exp(x));
      case kErf: VECTORS(erf(x));
      case kAtMost: VECTORS(x <= y ? splat(1) : Vec{});
      case kSelect: VECTORS(x != 0.0f ? y : z);
      case kRound:
        if (i->dtype == kBfloat16) EACH(length, out[j] = from_bf16(to_bf16(a[j])));
        else EACH(length, out[j] = from_fp16(to_fp16(a[j])));
        break;
      case kSum:
        if (!ma) std::fill(a + 1, a + width, a[0]);
        for (int64_t start = 0; start < width; start += i->size) {
          std::fill_n(out + start, i->target.mask ? i->size : kWidest, total(a + start, i->size));
        }
    }
#undef VECTORS
  }
}

#undef EACH
