"""The defaults of options that the parser leaves as None, as a command must know whether they were given."""

COMPARE_TOKENS, SCORE_TOKENS, CALIBRATION_TOKENS, TRAINING_TOKENS = 2048, 1024, 16384, 4096
MATCH = "start"

# On a CPU, and on a GPU.
DEMO_BATCH = 4, 16
BENCH_BATCH, BENCH_LAYERS, BENCH_ROUNDS = (1, 4), (4, 22), (3, 7)


def by_device(values: tuple[int, int]) -> str:
    return f"{values[0]} on a CPU, {values[1]} on a GPU"
