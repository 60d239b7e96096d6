"""What a run leaves behind: `centrifuge.json` beside its weights, and a few lines on where its rows went."""

import json
import os
from pathlib import Path
from typing import Any

import centrifuge
from centrifuge._training.history import History
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.settings import DropSchedule, Settings

NAME, FORMAT, VERSION = "centrifuge.json", "centrifuge-run", 1
_SKIPPED = {
    "padding": "padding",
    "shared": "shared within a micro-batch",
    "cached": "shared across micro-batches",
    "no_gradient": "reached by no gradient",
    "dropped": "dropped from the backward",
}


def write(folder: Path, settings: Settings, is_exact: bool) -> None:
    drop, select = settings.drop, settings.select
    chosen = {"select": select if isinstance(select, str) else "a callable"} if settings.filters else {}
    described = {"drop": list(drop.shares) if isinstance(drop, DropSchedule) else drop} | chosen
    described |= {name: getattr(settings, name) for name in ("fused_head", "compact", "whole_step", "backend")}
    described |= {"check_recomputation": True} if settings.check_recomputation else {}
    record = {"format": FORMAT, "version": VERSION, "centrifuge": centrifuge.__version__, "exact": is_exact}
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


def summary(history: History, since: tuple[int, ...], is_exact: bool, ranks: int) -> list[str]:
    shares = {name.removeprefix("rows/"): share for name, share in history.shares_since(since).items()}
    if not shares:
        return []
    rows = f"{sum(history.rows) - sum(since):,} rows{' on the first rank' if ranks > 1 else ''}"
    skipped = ", ".join(f"{shares[name]:.1%} {words}" for name, words in _SKIPPED.items() if shares[name])
    obstacles = [
        message.removesuffix(" The result is right, but takes longer.") for message in history.warnings.values()
    ]
    if not (obstacles or shares["shared"] or shares["cached"]):
        obstacles = [f"Too few samples of a step start with the same {LEAST_RUN} tokens, so none were shared."]
    return [
        f"{shares['computed']:.1%} of {rows} were computed in full. The gradient was "
        f"{'exact' if is_exact else 'approximate'}.",
        f"Skipped: {skipped or 'none'}.",
        *(f"In the way of more: {message}" for message in obstacles),
    ]
