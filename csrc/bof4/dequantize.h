// A row of weights. Each block scales and rounds the 16 levels, and its weights are then only looked up.

TARGET inline Words bf16_bits(Vec x) { return ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16; }

template <int kDtype>
__attribute__((always_inline)) TARGET inline void dequantize_block(const uint8_t* codes, int64_t block,
                                                                  const float* levels, float scale, char* out) {
  alignas(64) Words table[16 / kLanes], shifted[16 / kLanes];
  for (int i = 0; i < 16 / kLanes; ++i) {
    const Vec scaled = load<Vec>(levels + i * kLanes) * scale;
    table[i] = kDtype == kBfloat16 ? bf16_bits(scaled) : (Words)scaled;
    if (kDtype == kFloat16) for (int lane = 0; lane < kLanes; ++lane) table[i][lane] = to_fp16(scaled[lane]);
    shifted[i] = table[i] << 16;
  }
  Words* target = reinterpret_cast<Words*>(out);
  const Words lane = lane_numbers();
  for (int64_t i = 0; i < block / 2; i += kLanes) {
    const Words bytes = widen(codes + i);
    if (kDtype == kFloat32) {
      for (uint32_t half = 0; half < 2; ++half) {
        const Words weights = lookup(table, permute(bytes, (lane + half * kLanes) / 2) >> lane % 2 * 4);
        std::memcpy(static_cast<void*>(target++), &weights, sizeof weights);
      }
    } else {
      const Words pairs = lookup(table, bytes) | lookup(shifted, bytes >> 4);
      std::memcpy(static_cast<void*>(target++), &pairs, sizeof pairs);
    }
  }
}

template <int kDtype>
TARGET void dequantize_as(const Matrix w, int64_t row, char* out) {
  constexpr int64_t kSize = kDtype == kFloat32 ? 4 : 2;
  char partial[kLargestBlock * kSize];
  for (int64_t b = 0; b < w.blocks; ++b) {
    const int64_t index = row * w.blocks + b, left = w.columns - b * w.block;
    char* target = out + b * w.block * kSize;
    const uint8_t* codes = w.codes + index * (w.block / 2);
    dequantize_block<kDtype>(codes, w.block, w.levels, from_bf16(w.scales[index]), left < w.block ? partial : target);
    if (left < w.block) std::memcpy(target, partial, left * kSize);
  }
  for_outliers(w, row, [&](int64_t column, float value) { write(out, column, kDtype, value); });
}

// `spare` holds a row in fp32, so that a weight with a column scale is rounded once.
TARGET inline void dequantize(const Matrix& w, int64_t row, char* out, int dtype, float* spare) {
  if (w.column_scales) {
    dequantize_as<kFloat32>(w, row, reinterpret_cast<char*>(spare));
    for (int64_t i = 0; i < w.columns; ++i) spare[i] *= from_bf16(w.column_scales[i]);
    write_all(out, 0, dtype, spare, w.columns);
  } else if (dtype == kBfloat16) dequantize_as<kBfloat16>(w, row, out);
  else if (dtype == kFloat16) dequantize_as<kFloat16>(w, row, out);
  else dequantize_as<kFloat32>(w, row, out);
}
