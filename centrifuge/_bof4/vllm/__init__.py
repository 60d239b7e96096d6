"""BOF4 in vLLM: the `quantization` method, and the `linear` layers that it builds."""
