"""All that the scripts in benchmarks/ import of the package, beside its public names. It is not for users."""

# ruff: noqa: F401
from centrifuge._hf.cache import cache_argument
from centrifuge._training.packing.masks import bounds_of_function
from centrifuge._training.prefixes.cache import AddPendingGrad
from centrifuge._training.prefixes.grouping import Summary, deal, distinct_rows
from centrifuge._training.prefixes.tokens import read as read_tokens
from centrifuge.cli._bench import llama_cpp
from centrifuge.cli._bench.bof4_suites import as_if_decoding, nf4_model
from centrifuge.cli._bench.gpu import jobs as gpu_jobs
from centrifuge.cli._bench.hybrid_suite import QWEN3_5
from centrifuge.cli._quantize import tallying, total
from centrifuge.cli._shared.cases import SMOLLM2, TINYLLAMA, Case, llama, twin, word_tokenizer
from centrifuge.cli._shared.layouts import documents
from centrifuge.cli._shared.machine import describe, hardware, keep_freed_memory, now, pick_device, versions
from centrifuge.cli._shared.results import Log, Results, Row
from centrifuge.cli._shared.writing import replacing
