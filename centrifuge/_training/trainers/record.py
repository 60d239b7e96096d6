"""What a run leaves behind: `centrifuge.json` beside its weights, and a few lines on where its rows went."""

import json
import os
from pathlib import Path
from typing import Any

from centrifuge._training.history import FP8, RIGHT_BUT_SLOWER
from centrifuge._training.layers.noise import noise_settings
from centrifuge._training.model.state import Patch
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.probe.conditions import has_fp8_classes
from centrifuge._training.settings import DropSchedule, Settings
from centrifuge._version import __version__

NAME = "centrifuge.json"
FORMAT = "centrifuge-run"
VERSION = 1
_SKIPPED = {
    "padding": "padding",
    "shared": "shared within a micro-batch",
    "cached": "shared across micro-batches",
    "no_gradient": "reached by no gradient",
    "dropped": "dropped from the backward",
}


def _is_filtered(patch: Patch) -> bool:
    return patch.history.has_filtered or patch.settings.may_drop_rows


def _uses_fp8(patch: Patch) -> bool:
    return patch.history.uses_fp8 or has_fp8_classes([*patch.decoder.modules()])


def is_exact(patch: Patch) -> bool:
    return not (_is_filtered(patch) or _uses_fp8(patch))


def exactness(patch: Patch) -> str:
    """What the gradient is, as far as is known by now."""
    if _is_filtered(patch):
        return "approximate"
    if _uses_fp8(patch):
        return "the stock model's but for fp8's rounding"
    if patch.settings.compact is not False and noise_settings(patch.model.modules()):
        return "exact, with other random numbers for the model's dropout"
    return "exact"


def write(folder: Path, settings: Settings, is_exact: bool) -> None:
    drop = settings.drop
    select = settings.select
    chosen = {"select": select if isinstance(select, str) else "a callable"} if settings.filters else {}
    described = {"drop": list(drop.shares) if isinstance(drop, DropSchedule) else drop} | chosen
    described |= {name: getattr(settings, name) for name in ("fused_head", "compact", "whole_step", "backend")}
    described |= {"check_recomputation": True} if settings.check_recomputation else {}
    record = {"format": FORMAT, "version": VERSION, "centrifuge": __version__, "exact": is_exact}
    partial = folder / f".{NAME}.{os.getpid()}"
    try:
        partial.write_text(json.dumps(record | {"settings": described}, indent=1) + "\n", encoding="utf-8")
        partial.replace(folder / NAME)
    finally:
        partial.unlink(missing_ok=True)


def read(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / NAME).is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT or not isinstance(record["exact"], bool):
            raise ValueError(f"its format is {record['format']!r}")
        is_newer = record["version"] > VERSION
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a whole record of a run ({error!r}); restore it, or delete it.") from None
    if is_newer:
        raise ValueError(f"{path} has format version {record['version']}; upgrade Centrifuge to resume from it.")
    return record


def summary(patch: Patch, since: tuple[int, ...], was_exact: bool, ranks: int) -> list[str]:
    """`was_exact` is of the run that this one resumed from."""
    history = patch.history
    shares = {name.removeprefix("rows/"): share for name, share in history.shares_since(since).items()}
    if not shares:
        return []
    rows = f"{sum(history.rows) - sum(since):,} tokens{' on the first rank' if ranks > 1 else ''}"
    skipped = ", ".join(f"{shares[name]:.1%} {words}" for name, words in _SKIPPED.items() if shares[name])
    obstacles = [
        message.replace(f" {RIGHT_BUT_SLOWER}", "") for topic, message in history.warnings.items() if topic != FP8.topic
    ]
    if not (obstacles or shares["shared"] or shares["cached"]):
        obstacles = [f"Too few samples of a step start with the same {LEAST_RUN} tokens, so none were shared."]
    return [
        f"Of {rows}, padding included, {shares['computed']:.1%} were computed in full. The gradient was "
        f"{exactness(patch) if was_exact else 'approximate'}.",
        f"Skipped: {skipped or 'none'}.",
        *(f"Why no more was saved: {message}" for message in obstacles),
    ]
