// Vector arithmetic. Included once for each instruction set, with TARGET and kLanes defined.

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

TARGET inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
TARGET inline Vec splat(float x) { return x - Vec{}; }
TARGET inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. This is n, plus 1.5 * 2^23, which rounds it to an integer.
constexpr float kRounding = 12582912.0f;
TARGET inline Vec shifted_exponent(Vec x) { return x * 1.44269504f + kRounding; }
TARGET inline Vec exponent_of_exp(Vec x) { return shifted_exponent(x) - kRounding; }
TARGET inline Vec reduced(Vec x, Vec n) { return x - n * 0.693145752f - n * 1.42860677e-6f; }

TARGET inline Vec exp_near_zero(Vec r) {
  Vec y = r * (1.0f / 720) + 1.0f / 120;
  y = y * r + 1.0f / 24;
  y = y * r + 1.0f / 6;
  y = y * r + 0.5f;
  y = y * r + 1.0f;
  return y * r + 1.0f;
}

TARGET inline Vec power_from_shifted(Vec shifted) { return (Vec)((((Ints)shifted + 127) & 0xff) << 23); }

// Exactly 0 far below zero; NaN stays NaN.
TARGET inline Vec exp(Vec x) {
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = shifted_exponent(clamped);
  const Vec y = exp_near_zero(reduced(clamped, shifted - kRounding));
  return x < -87.0f ? Vec{} : y * power_from_shifted(shifted);
}

// 2^n for a whole n <= 0. Exactly 0 far below zero.
TARGET inline Vec power_of_two(Vec n) { return n < -125.0f ? Vec{} : power_from_shifted(n + kRounding); }

// exp(x) / 2^peak, for a whole peak >= exponent_of_exp(x). Its digits do not depend on the peak.
TARGET inline Vec scaled_exp(Vec x, Vec peak) {
  const Vec n = exponent_of_exp(x), below = n - peak;
  Vec r = reduced(x, n);  // beyond 1 only where x has no digits after the point
  r = larger(splat(-1.0f), r > 1.0f ? splat(1.0f) : r);
  return below < -125.0f ? Vec{} : exp_near_zero(r) * power_from_shifted(below + kRounding);
}

// Near zero the closed form cancels, and the cap would magnify that error.
TARGET inline Vec tanh(Vec x) {
  const Vec x2 = x * x;
  const Vec series = x + x * x2 * (-1.0f / 3 + x2 * (2.0f / 15 - x2 * (17.0f / 315)));
  return x2 < 0.04f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}
