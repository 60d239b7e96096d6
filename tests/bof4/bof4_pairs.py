"""QLoRA beside the same adapters on dense weights."""

import copy

from bof4_models import dense_twin
from models import build
from qlora import adapted

import centrifuge


def qlora_pair(family="llama", **options):
    """QLoRA, and the same adapters on the dequantized weights."""
    stock = build(family)
    model = centrifuge.quantize(copy.deepcopy(stock))
    twin = dense_twin(model, stock)
    return adapted(model, **options), adapted(twin, **options)
