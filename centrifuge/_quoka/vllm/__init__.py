"""QuoKA in vLLM: its `settings`, the `finding` of heads, the `attention` back ends, and their decoding `step`."""
