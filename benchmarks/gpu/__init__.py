"""The parts of `make gpu-check`.

`stages` lists the cases, `run` keeps time and files, and `pool` runs each case.
`variants` launches what the benchmarks will, for `assembly` to compile and read. `profile` and `tune` are the two
stages that are no test and no benchmark.
"""
