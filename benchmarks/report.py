"""Redraws the manual's tables and chart from the last run of each load: `python -m benchmarks.report`."""

import json
import re
from statistics import median

from benchmarks import BUILD, ROOT
from benchmarks.contenders import PEERS
from benchmarks.loads import LOADS

Runs = dict[str, list[dict]]
"""Each server's runs of one load."""

RESULTS = BUILD / "results.json"
_COLUMNS = {
    "rps": ("A second", ",.1f"),
    "eight": ("A second, eight streams", ",.1f"),
    "first_ms": ("First token ms", ".0f"),
    "p50_ms": ("p50 ms", ".3f"),
    "p99_ms": ("p99 ms", ".2f"),
    "cpu_ms": ("CPU ms/req", ".3f"),
    "pss_mb": ("PSS MB", ",.0f"),
    "start_s": ("Start s", ".1f"),
}
_PANELS = [
    ("W1", "rps", "Small model, 32 connections\nrequests a second"),
    ("W2", "p50_ms", "Small model, 1 connection\nmedian ms, lower is better"),
    ("W3", "rps", "MiniLM\nrequests a second"),
    ("W4", "rps", "ResNet-50 in JSON\nrequests a second"),
    ("W5", "rps", "ResNet-50 in binary\nrequests a second"),
    ("W5", "pss_mb", "ResNet-50 in binary\nMB of memory, lower is better"),
]


def table(runs_by_server: Runs) -> str:
    columns = {key: one for key, one in _COLUMNS.items() if any(key in runs[0] for runs in runs_by_server.values())}
    head = ["Server", *(title for title, _ in columns.values()), "A second, least to most"]
    lines = [head, ["---", *["--:"] * (len(head) - 1)]]
    for name, runs in runs_by_server.items():
        cells = [
            format(median(run[key] for run in runs), style) if key in runs[0] else ""
            for key, (_, style) in columns.items()
        ]
        rates = [run["rps"] for run in runs]
        lines.append([name, *cells, f"{min(rates):,.1f} to {max(rates):,.1f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(results: dict[str, Runs]) -> str:
    lines = ["| Load | Measure | modelpool | Best peer | Ratio |", "|---|---|--:|--:|--:|"]
    for load, key in sorted(
        [(load, key) for load, key, _ in _PANELS] + [(load, "p99_ms") for load in LOADS], key=lambda row: row[0]
    ):
        medians = {name: median(run[key] for run in results[load][name]) for name in ("modelpool", *PEERS)}
        best, (title, style) = (max if key == "rps" else min)(PEERS, key=medians.get), _COLUMNS[key]
        ours, theirs = medians["modelpool"], medians[best]
        lines.append(f"| {load} | {title} | {ours:{style}} | {best}, {theirs:{style}} | {ours / theirs:.2f} |")
    return "\n".join(lines)


def draw(results: dict[str, Runs]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 5.6), layout="constrained")
    for axes, (load, key, title) in zip(figure.subplots(2, 3).flat, _PANELS, strict=True):
        values = {name: [run[key] for run in results[load][name]] for name in ("modelpool", *PEERS)}
        names = sorted(values, key=lambda name: median(values[name]), reverse=key != "rps")
        middles = [median(values[name]) for name in names]
        spread = [[abs(end(values[name]) - median(values[name])) for name in names] for end in (min, max)]
        colours = ["#2563eb" if name == "modelpool" else "#c3c9d4" for name in names]
        bars = axes.barh(names, middles, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        axes.bar_label(bars, [f"{value:,.0f}" if value > 99 else f"{value:.3g}" for value in middles], padding=4)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.22)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "benchmarks.png", dpi=110)


def keep(load: str, runs: Runs) -> None:
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {load: runs}
    RESULTS.write_text(json.dumps(results, indent=1))
    redraw()


def redraw() -> None:
    """Each table goes between `<!-- LOAD -->` and `<!-- end -->`."""
    results = json.loads(RESULTS.read_text())
    tables = {load: table(runs) for load, runs in results.items()}
    if results.keys() >= LOADS.keys():
        tables["summary"] = summary(results)
        draw(results)
    for page in (ROOT / "docs/benchmarks.md", ROOT / "benchmarks/README.md"):
        text = page.read_text()
        for name, lines in tables.items():
            text = re.sub(rf"(?s)<!-- {name} -->.*?<!-- end -->", f"<!-- {name} -->\n{lines}\n<!-- end -->", text)
        page.write_text(text)


if __name__ == "__main__":
    redraw()
