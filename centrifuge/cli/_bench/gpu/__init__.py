"""The parts of `make gpu-check` that reach into the kernels.

`variants` launches what the benchmarks will, so that it can be compiled ahead. `tune` tries tile sizes and crossovers,
and `profile` splits a step's time by kernel. `jobs` is what the worker processes of benchmarks/gpu call.
"""
