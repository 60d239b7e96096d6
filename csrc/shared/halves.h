// bf16 and fp16 to and from fp32, in integer arithmetic that any compiler can vectorise.

template <typename To, typename From>
__attribute__((always_inline)) inline To bits_as(From x) {
  To y;
  std::memcpy(&y, &x, sizeof y);
  return y;
}

__attribute__((always_inline)) inline float from_bf16(uint16_t h) { return bits_as<float>(uint32_t{h} << 16); }

__attribute__((always_inline)) inline float from_fp16(uint16_t h) {
  const int32_t size = h & 0x7fff, small = -(size < 0x0400), special = -(size >= 0x7c00);
  const int32_t normal = ((size << 13) + (112 << 23)) | (special & 0x7f800000);
  const int32_t subnormal = bits_as<int32_t>(static_cast<float>(size) * 0x1p-24f);
  return bits_as<float>((uint32_t{h} & 0x8000) << 16 | (subnormal & small) | (normal & ~small));
}

// Both round to the nearest, ties to even.
__attribute__((always_inline)) inline uint16_t to_bf16(float x) {
  const uint32_t bits = bits_as<uint32_t>(x);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__attribute__((always_inline)) inline uint16_t to_fp16(float x) {
  const uint32_t bits = bits_as<uint32_t>(x), size = bits & 0x7fffffff;
  // Floats from 0.5 to 1 are 2^-24 apart, as fp16's subnormals are.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) & 0xffff;
  const uint32_t normal = std::min<uint32_t>((size - (112 << 23) + 0x0fff + (size >> 13 & 1)) >> 13, 0x7c00);
  return (bits >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : size < (113 << 23) ? subnormal : normal);
}
