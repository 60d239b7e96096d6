"""`centrifuge quantize`: writes a BOF4 copy of a model, and reports its size and error."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

import centrifuge
from centrifuge._bof4 import products, shards
from centrifuge._bof4.hf import replacing
from centrifuge._bof4.hf.calibrate import in_rows
from centrifuge._bof4.reference import Packed
from centrifuge.cli._defaults import CALIBRATION_TOKENS
from centrifuge.cli._shared import layouts, machine, saving, tokenizing, writing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source


class Tally(NamedTuple):
    weights: float
    bytes: float
    outliers: float
    squared_error: float
    squared_norm: float

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.weights

    @property
    def error(self) -> float:
        """The mean squared error, over the mean squared weight."""
        return self.squared_error / self.squared_norm if self.squared_norm else 0.0


def total(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


@contextmanager
def tallying() -> Iterator[dict[str, Tally]]:
    """Collects the size and error of each layer that is quantized inside the block."""
    found = {}

    def note(name: str, weight: Tensor, packed: Packed) -> None:
        stack, sums = weight.detach() if weight.dim() == 3 else weight.detach()[None], [0.0, 0.0]
        for i, matrix in enumerate(stack):
            own = products.dequantize(
                shards.part(packed, i, len(stack)).tensors(), matrix.shape[1], torch.float32, "auto"
            )
            for j, x in enumerate((own - matrix, matrix.float())):
                sums[j] += float(x.norm(dim=1).double().square().sum())
        size = sum(x.nbytes for x in packed.tensors())
        found[name] = Tally(weight.numel(), size, int(packed.outlier_starts[-1]), *sums)

    token = replacing.observer.set(note)
    try:
        yield found
    finally:
        replacing.observer.reset(token)


def _calibration(options: argparse.Namespace, source: Source) -> list[Tensor]:
    wanted, tokenizer = options.tokens or CALIBRATION_TOKENS, source.tokenizer
    text = "\n\n".join(layouts.documents(options.calibrate, options.fields, tokenizer, 64 * wanted))
    before, after = tokenizing.around(tokenizer)
    ids = [*before, *tokenizing.first(tokenizer, text, wanted), *after][:wanted]
    if len(ids) < wanted:
        print(f"{options.calibrate} has {len(ids):,} tokens, fewer than {wanted:,}; calibrating on all of them.")
    return in_rows(ids, source.config.get_text_config())


def _quantized(options: argparse.Namespace, source: Source, device: torch.device) -> Any:
    source.check_dense()
    settings = centrifuge.BOF4Config(
        *(options.variant, options.metric, options.block_size, options.outlier_quantile, options.search, options.skip),
        column_scales=options.column_scales,
        vision=options.vision,
        calibration=options.calibrate and _calibration(options, source),
    )
    return source.model(False, settings, dtype=options.dtype or "auto", device_map=device)


def _report(tallies: dict[str, Tally], model: Any, out: Path) -> str:
    from tabulate import tabulate  # `make gpu-check` imports this module, and must not need it

    kinds = defaultdict(list)
    for name, tally in tallies.items():
        kinds[replacing.summary([name])].append(tally)
    whole = total(tallies.values())
    rows = [
        [name, f"{x.weights:,}", f"{x.bits:.2f}", f"{x.outliers / x.weights:.2%}", f"{x.error**0.5:.2%}"]
        for name, x in (*((name, total(group)) for name, group in kinds.items()), ("all", whole))
    ]
    rest = sum(p.nbytes for p in model.parameters()) - whole.bytes
    before, after = (rest + size for size in (whole.weights * model.dtype.itemsize, whole.bytes))
    return (
        tabulate(
            rows, ["layers", "weights", "bits a weight", "outliers", "RMS error / RMS weight"], disable_numparse=True
        )
        + f"\n\nWrote {out}. Its size went from {before / 1e6:,.2f} MB to {after / 1e6:,.2f} MB, "
        f"of which {rest / 1e6:,.2f} MB is not quantized.\nImport centrifuge before you load it with from_pretrained."
    )


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    writing.check_new(options.out)
    if (options.tokens or options.fields) and not options.calibrate:
        raise UsageError(f"--{'tokens' if options.tokens else 'fields'} applies to --calibrate alone")
    source = Source(options.model, options.base)
    with writing.new_folder(options.out) as partial, tallying() as tallies, machine.returning_freed_memory():
        saving.save_tokenizer(source, partial)
        try:
            model = _quantized(options, source, device)
        except (ValueError, TypeError, SafetensorError) as error:
            raise UsageError(f"cannot quantize {options.model}: {error}") from None
        try:
            with saving.generation_settings(model, partial):
                model.save_pretrained(partial)
        except SafetensorError as error:
            raise UsageError(f"cannot write {options.out}: {error}") from None
    print(_report(tallies, model, options.out))
    return 0
