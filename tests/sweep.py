"""Tries all three methods on every type of causal language model. `python tests/sweep.py` writes docs/models.md."""

import copy
import re
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from cutting import answers
from micro_batches import cached_rows
from models import (
    checkpointed,
    facts_of,
    gradient_error,
    grouped,
    mixer_oracle,
    sparse_oracle,
    tokens,
    uses_our_attention,
    without_noise,
)
from tiny import tiny
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import centrifuge
from centrifuge._bof4.hf import replacing
from centrifuge._bof4.hf.experts import BOF4Experts, stacks_of
from centrifuge.nn import BOF4Linear

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[1] / "docs/models.md"
START = "\n## The table\n"
SPARSE = {"budget": 16, "chunk": 8, "queries": 4, "dense_tail": 4, "rule": "pooled"}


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


def assert_no_memory(stock):
    """A trainer's micro-batches may change places only as the models of transformers carry nothing between passes."""
    fresh, batch = copy.deepcopy(stock), {"input_ids": tokens(2), "labels": tokens(2)}
    (first,) = _losses(fresh, **batch)
    list(_losses(fresh, **{name: tokens(2, 40, 2) for name in batch}))
    torch.testing.assert_close(*_losses(fresh, **batch), first, rtol=1e-6, atol=0)


def loss_reads_padding(stock):
    """As that of Moshi does in transformers 5.10, which shifts the labels twice."""
    inputs = grouped()
    output = stock(**inputs, use_cache=False)
    (gradient,) = torch.autograd.grad(output.loss, output.logits, allow_unused=True)
    return gradient is not None and bool(gradient[inputs["attention_mask"] == 0].any())


def training(stock):
    """Exact against the stock model, and filtered against the oracle."""
    assert_no_memory(stock)
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    try:
        for inputs in (left_padded(), grouped()):
            torch.testing.assert_close(*_losses(model, stock, **inputs), rtol=1e-5, atol=0)
            assert gradient_error(model, stock) < 1e-3
    except RuntimeError as error:
        if not (re.search("tokens of padding.*compact=False", str(error)) and loss_reads_padding(stock)):
            raise
        centrifuge.patch(model, 0, compact=False)
        torch.testing.assert_close(*_losses(model, stock, **grouped()), rtol=1e-5, atol=0)
        assert gradient_error(model, stock) < 1e-3
        return "only with compact=False"
    saves = centrifuge.last_step(model).rows["padding"] or centrifuge.last_step(model).rows["shared"]
    try:
        for size in (1, 2, 3, 4):  # the probe's own shapes must not matter, so each size meets a new patch
            model = centrifuge.patch(centrifuge.unpatch(model), 0.5)
            assert mixer_oracle(model, stock, **{name: x[:size] for name, x in grouped().items()}) < 1e-3
    except NotImplementedError:
        if not saves:
            raise
        return "exact only"
    assert centrifuge.last_step(model).rows["dropped"] > 20
    if not uses_our_attention(model):
        return "linears"
    return "in parts" if facts_of(model).layers_in_parts else "yes"


def across_the_step(stock):
    """Four answers to one prompt, one to a micro-batch, with checkpointing. The first rows are padding."""
    real = torch.arange(140)[None] >= 3
    batches = [batch | {"attention_mask": real.long()} for batch in answers()]
    stock = checkpointed(stock) if stock.supports_gradient_checkpointing else stock
    model = centrifuge.patch(copy.deepcopy(stock))
    # Moving the positions by three changes the stock gradient of a tiny Gemma 4 by 1e-3, through rounding alone.
    if not any(cached_rows(model, stock, batches, bound=5e-3)):
        return "no"
    return "yes" if facts_of(model).layers_form_a_chain else "by its cache"


@torch.no_grad()
def prefill(stock):
    model, ids = centrifuge.patch_prefill(copy.deepcopy(stock.eval()), **SPARSE), tokens(2, 61)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = model(ids, use_cache=False).logits
    if any("no full-attention layer" in str(each.message) for each in caught):
        assert torch.equal(got, stock(ids, use_cache=False).logits)
        return "nothing to do"
    torch.testing.assert_close(got, sparse_oracle(stock, ids, **SPARSE), rtol=1e-3, atol=2e-4)
    assert not torch.equal(got, stock(ids, use_cache=False).logits)
    assert centrifuge.find_heads(model)
    return "yes"


@torch.no_grad()
def bof4(stock):
    """Against the dequantized weights, and saved and loaded."""
    model, twin = centrifuge.quantize(copy.deepcopy(stock.eval())), copy.deepcopy(stock)
    for name, layer in model.named_modules():
        if isinstance(layer, BOF4Linear):
            replacing.matrix(twin.get_submodule(name)).copy_(layer.dequantize())
        for own in stacks_of(layer) if isinstance(layer, BOF4Experts) else ():
            twin.get_submodule(name).get_parameter(own).copy_(layer.dequantize(own))
    torch.testing.assert_close(*(m(tokens(), use_cache=False).logits for m in (model, twin)), rtol=1e-3, atol=2e-4)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)
    return "yes"


METHODS = training, across_the_step, prefill, bof4
CAUSES = {
    "other means than transformers' AttentionInterface": "no `AttentionInterface`",
    "attention takes": "attention takes more tensors",
    "attention mask itself": "it reads its mask",
    "computed its loss without": "with `labels`, it has its own loss",
    "a KV cache of its own": "it keeps a cache in training",
    "found no decoder layers": "needs `layers=`",
}


def _verdict(method, stock):
    """A refusal is an error that the package raises itself, of the kinds that the docs name."""
    try:
        return method(copy.deepcopy(stock))
    except (NotImplementedError, TypeError, ValueError) as error:
        if not re.search(r"Centrifuge|centrifuge|BOF4|causal language model|nn\.Linear", str(error)):
            raise
        return "refused: " + next((short for text, short in CAUSES.items() if text in str(error)), str(error))


def verdicts(kind):
    """None if the stock model does not build or train at this size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            stock = without_noise(tiny(kind))
            assert next(_losses(copy.deepcopy(stock), **grouped())).isfinite()
        except Exception:
            return None
        return [_verdict(method, stock) for method in METHODS]


def page(found):
    """The table of docs/models.md, below its introduction."""
    built = {kind: row for kind, row in found.items() if row}
    works = [sum(not row[i].startswith("refused") for row in built.values()) for i in range(len(METHODS))]
    in_parts = [row[1] for row in built.values() if row[0] in ("in parts", "linears")]
    groups = {}
    for kind, row in built.items():
        groups.setdefault(tuple(row), []).append(f"`{kind}`")
    lines = [f"| {', '.join(kinds)} | {' | '.join(row)} |" for row, kinds in groups.items()]
    return "\n".join(
        [
            PAGE.read_text().partition(START)[0] + START,
            f"With transformers {transformers.__version__}, {len(built)} of {len(found)} types build at this size. "
            f"`patch` takes {works[0]} of them, `patch_prefill` {works[2]} and `quantize` {works[3]}. "
            f"Of the {len(in_parts)} that run in parts or by their linears, {in_parts.count('by its cache')} share "
            "across the step.",
            "\n| model type | `patch` | across the step | `patch_prefill` | `quantize` |\n|---|---|---|---|---|",
            *sorted(lines, key=len, reverse=True),
            f"\nNot tried: {', '.join(f'`{kind}`' for kind in found if kind not in built)}.\n",
        ]
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    PAGE.write_text(page({kind: verdicts(kind) for kind in tqdm(KINDS)}))
