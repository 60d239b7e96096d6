"""`centrifuge report`: results as tables and as a plot."""

import argparse
import importlib.util
import statistics
from pathlib import Path

from centrifuge.cli._shared import results as bench_results
from centrifuge.cli._shared import writing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.machine import describe
from centrifuge.cli._shared.results import Results, Row

_IMAGES = (".png", ".svg", ".pdf")
_BY_LENGTH = {
    "attention": "attention backward",
    "prefill": "prefill attention",
    "first-token": "time to first token",
    "bof4": "a 4-bit layer",
    "generate": "time for each new token",
    "quantize": "quantizing a model",
    "serve": "a server's time",
}


def amount(value: float, unit: str) -> str:
    if unit == "count":
        return f"{value:g}"
    if unit == "bytes":
        return f"{value / 2**30:.2f} GiB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.2f} ms" if value >= 1e-4 else f"{value * 1e6:.1f} us"


def _contest(row: Row) -> str:
    return f"{row.settings.get('candidate', 'filtered')} / {row.baseline}"


def _setting(row: Row) -> str:
    if "drop" in row.settings:
        return f"{row.settings['drop']:.0%}"
    return f"budget {row.settings['budget']}" if "budget" in row.settings else ""


def _rate(row: Row) -> str:
    """Ours, for a kernel."""
    units = {"operations": (1e12, "TFLOP/s"), "dense operations": (1e12, "TFLOP/s as if dense"), "bytes": (1e9, "GB/s")}
    seconds = statistics.median(row.samples)
    return "".join(f"{row.settings[x] / seconds / n:.3g} {unit}" for x, (n, unit) in units.items() if x in row.settings)


def line(row: Row) -> list[object]:
    ratio, verdict, medians = row.ratio, "", map(statistics.median, (row.baseline_samples, row.samples))
    if row.target is not None:
        digits = 2 if "drop" in row.settings else 3
        verdict = f"<= {row.target:.{digits}f}: {'met' if ratio['median'] <= row.target else 'MISSED'}"
    return [
        row.suite,
        _contest(row),
        f"{row.settings['batch']} x {row.settings['tokens']} {row.settings['dtype']}",
        row.metric,
        _setting(row),
        *(f"{1 / x:.1f} tokens/s" if row.metric == "token" else amount(x, row.unit) for x in medians),
        _rate(row),
        f"{ratio['median']:.3f}",
        f"{ratio['min']:.3f}-{ratio['max']:.3f} ({len(row.samples)})",
        verdict,
    ]


def _in_order(rows: list[Row]) -> list[Row]:
    suites = list(dict.fromkeys(row.suite for row in rows))
    return sorted(
        rows, key=lambda r: (suites.index(r.suite), r.settings["tokens"], r.metric, r.settings.get("drop", 0))
    )


def text(results: Results) -> str:
    from tabulate import tabulate  # `make gpu-check` imports this module, and must not need it

    setting = "drop" if all("drop" in row.settings for row in results.rows) else "setting"
    headers = [
        "suite",
        "compared",
        "tokens",
        "metric",
        setting,
        "baseline",
        "ours",
        "our rate",
        "ratio",
        "range (rounds)",
        "target",
    ]
    table = tabulate(map(line, _in_order(results.rows)), headers, disable_numparse=True)
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return "\n".join([describe(results.hardware), versions, *results.notes, "", table])


def _plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    suites = list(dict.fromkeys(row.suite for row in results.rows))
    figure = Figure(figsize=(5.5 * len(suites), 3.8), layout="constrained")
    for axes, suite in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites, strict=True):
        lines: dict[str, list[tuple[float, Row]]] = {}
        for row in _in_order([row for row in results.rows if row.suite == suite]):
            tokens, drop = row.settings["tokens"], row.settings.get("drop", 0)
            label, x = f"{row.metric}, {tokens} tokens: {_contest(row)}", 100 * drop
            if suite == "attention":
                label, x = f"{drop:.0%} dropped", tokens
            elif suite in _BY_LENGTH:
                label, x = f"{row.metric}: " * (suite == "serve") + _contest(row), tokens
            lines.setdefault(label, []).append((x, row))
        for label, points in lines.items():
            xs = [x for x, _ in points]
            axes.plot(xs, [row.ratio["median"] for _, row in points], marker="o", label=label)
            axes.fill_between(xs, *([row.ratio[end] for _, row in points] for end in ("min", "max")), alpha=0.2)
        if suite not in _BY_LENGTH:
            axes.set(title=suite, xlabel="tokens dropped, %", xticks=xs)
        else:
            axes.set(title=_BY_LENGTH[suite], xlabel="tokens", xscale="log")
            ticks = [x for x in xs if int(x).bit_count() == 1] or xs
            axes.set_xticks(ticks, map(str, ticks))
            axes.minorticks_off()
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
        axes.set_ylabel("ratio to the baseline (lower is better)")
        axes.set_ylim(bottom=0)
        axes.legend(fontsize=8)
    figure.suptitle(f"{describe(results.hardware)}, {results.rows[0].settings['dtype']}", fontsize=9, parse_math=False)
    with writing.replacing(path) as partial:
        figure.savefig(partial, dpi=110)


def run(options: argparse.Namespace) -> int:
    from centrifuge.cli._compare import comparison

    with bench_results.opened(options.file, {x.FORMAT: x.VERSION for x in (bench_results, comparison)}) as data:
        if data["format"] == comparison.FORMAT:
            if options.plot:
                raise UsageError("--plot draws the results of `centrifuge bench` alone")
            print(comparison.text(data))
            return 0
        results = Results.of(data)
    if options.plot:
        if options.plot.suffix.lower() not in _IMAGES:
            raise UsageError(f"--plot takes a name that ends in {', '.join(_IMAGES)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib: install it, or Centrifuge's `plot` extra")
        if not results.rows:
            raise UsageError(f"{options.file} has no measurement to plot")
        _plot(results, options.plot)
    print(text(results))
    return 0
