"""Tries all three methods on every type of causal language model. `python tests/sweep.py` writes docs/models.md."""

import copy
import re
import sys
import warnings
from pathlib import Path

import torch
import transformers
from models import gradient_error, grouped, mixer_oracle, sparse_oracle, tokens, without_noise
from tiny import tiny
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import centrifuge
from centrifuge._bof4.hf import replacing
from centrifuge.nn import BOF4Linear

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[1] / "docs/models.md"
SPARSE = {"budget": 16, "chunk": 8, "queries": 4, "dense_tail": 4}


def left_padded():
    inputs = grouped()
    for row, gap in ((1, 4), (3, 7)):
        for x in inputs.values():
            x[row] = x[row].roll(gap)
    inputs["labels"][~inputs["attention_mask"].roll(1, 1)] = -100
    return inputs


def _losses(*models, **inputs):
    for model in models:
        model.zero_grad()
        torch.manual_seed(5)
        (loss := model(**inputs, use_cache=False).loss).backward()
        yield loss.detach()


def training(stock):
    """Exact against the stock model, and filtered against the oracle."""
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    for inputs in (grouped(), left_padded()):
        torch.testing.assert_close(*_losses(model, stock, **inputs), rtol=1e-5, atol=0)
        assert gradient_error(model, stock) < 2e-4
    assert mixer_oracle(centrifuge.patch(model, 0.5), stock, **grouped()) < 2e-4
    assert centrifuge.last_step(model).rows["dropped"] > 20
    parts = [layer.parts for layer in model._centrifuge_patch.layers.values()]
    return "linears" if not model._centrifuge_patch.attends else "in parts" if any(parts) else "yes"


@torch.no_grad()
def prefill(stock):
    model, ids = centrifuge.patch_prefill(copy.deepcopy(stock.eval()), **SPARSE), tokens(2, 61)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = model(ids, use_cache=False).logits
    torch.testing.assert_close(got, sparse_oracle(stock, ids, **SPARSE), rtol=1e-3, atol=2e-4)
    if any("no full-attention layer" in str(each.message) for each in caught):
        return "nothing to do"
    assert not torch.equal(got, stock(ids, use_cache=False).logits)
    return "yes"


@torch.no_grad()
def bof4(stock):
    model, twin = centrifuge.quantize(copy.deepcopy(stock.eval())), copy.deepcopy(stock)
    for name, layer in model.named_modules():
        if isinstance(layer, BOF4Linear):
            replacing.matrix(twin.get_submodule(name)).copy_(layer.dequantize())
    torch.testing.assert_close(*(m(tokens(), use_cache=False).logits for m in (model, twin)), rtol=1e-3, atol=2e-4)
    return "yes"


METHODS = training, prefill, bof4


def _verdict(method, stock):
    """A refusal is an error that the package raises itself, of the kinds that the docs name."""
    try:
        return method(stock)
    except (NotImplementedError, TypeError, ValueError) as error:
        if not re.search(r"Centrifuge|centrifuge|BOF4|causal language model|nn\.Linear", str(error)):
            raise
        return "refused: " + re.sub(r"^.* on the kept rows: |^.* sparsely, as ", "", str(error)).split(". ")[0]


def verdicts(kind):
    """None if the stock model does not build or train at this size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Centrifuge made a plan")
        try:
            stock = without_noise(tiny(kind))
            assert next(_losses(stock, **grouped())).isfinite()
        except Exception:
            return None
        return [_verdict(method, stock) for method in METHODS]


if __name__ == "__main__":
    import traceback

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for kind in KINDS[int(sys.argv[1]) :: 2] if sys.argv[1].isdigit() else sys.argv[1:]:
        warnings.simplefilter("ignore")
        try:
            stock = without_noise(tiny(kind))
            assert next(_losses(stock, **grouped())).isfinite()
        except Exception as e:
            print(kind, "NOBUILD", repr(e)[:200].replace("\n", " "), flush=True)
            continue
        for method in METHODS:
            try:
                print(kind, method.__name__, _verdict(method, stock)[:230], flush=True)
            except Exception as e:
                t = traceback.extract_tb(e.__traceback__)[-1]
                print(kind, method.__name__, "ERROR", repr(e)[:200].replace("\n", " "), t.filename[-40:], t.lineno, t.line[:90], flush=True)
                if not sys.argv[1].isdigit():
                    traceback.print_exc(limit=-14)
