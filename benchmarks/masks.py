"""The host's time to read a mask of packed documents and a sliding window, which transformers has not built."""

import functools
import statistics
import timeit

import torch
from transformers import masking_utils

from centrifuge.cli._bench import harness

DOCUMENT, WINDOW = 3000, 1024  # tokens


def seconds(tokens: int) -> float:
    documents = masking_utils.packed_sequence_mask_function(torch.arange(tokens)[None] // DOCUMENT)
    function = masking_utils.and_masks(masking_utils.sliding_window_causal_mask_function(WINDOW), documents)
    read = functools.partial(harness.bounds_of_function, 1, tokens, tokens, function, None, device="cpu")
    return statistics.median(timeit.repeat(read, number=1, repeat=9))


if __name__ == "__main__":
    for tokens in (2**14, 2**15, 2**16, 2**17):
        print(f"{tokens:>7,} tokens: {1000 * seconds(tokens):.1f} ms")
