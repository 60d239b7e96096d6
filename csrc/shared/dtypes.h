// Mirrored by `DTYPES` in centrifuge/_runtime/native.py.
enum Dtype { kFloat32, kBfloat16, kFloat16 };
