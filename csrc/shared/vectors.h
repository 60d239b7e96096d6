// Vector arithmetic. Included once for each instruction set, with TARGET and kLanes defined.

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

TARGET inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
TARGET inline Vec splat(float x) { return x - Vec{}; }
TARGET inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Exactly 0 far below zero; NaN stays NaN.
TARGET inline Vec exp(Vec x) {
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = clamped * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to an integer
  const Vec n = shifted - 12582912.0f;
  const Vec r = clamped - n * 0.693145752f - n * 1.42860677e-6f;
  Vec y = r * (1.0f / 720) + 1.0f / 120;
  y = y * r + 1.0f / 24;
  y = y * r + 1.0f / 6;
  y = y * r + 0.5f;
  y = y * r + 1.0f;
  y = y * r + 1.0f;
  const Vec power = (Vec)((((Ints)shifted + 127) & 0xff) << 23);
  return x < -87.0f ? Vec{} : y * power;
}

// Near zero the closed form cancels, and the cap would magnify that error.
TARGET inline Vec tanh(Vec x) {
  const Vec x2 = x * x;
  const Vec series = x + x * x2 * (-1.0f / 3 + x2 * (2.0f / 15 - x2 * (17.0f / 315)));
  return x2 < 0.04f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}
