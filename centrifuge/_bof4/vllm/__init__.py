"""BOF4 in vLLM: the `quantization` method, and the `linear` layers and `experts` that it builds, which are `opaque`."""
