"""The parts of `make gpu-check`.

`stages` lists the cases, `run` keeps time and files, `pool` runs each case, and `assembly` reads compiled kernels.
"""
