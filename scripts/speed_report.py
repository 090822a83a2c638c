"""Saved speed measurements, and the table and chart made from them."""

import json
import platform
import re
from pathlib import Path
from statistics import median
from typing import Any, TypedDict

from speed_rows import ROWS, Row

from kp import KpError

FORMAT_VERSION = 1


class Round(TypedDict):
    """One row, measured once on every side. Speeds are tokens a second."""

    kp: float
    ceiling: float
    peers: dict[str, float]


class Record(TypedDict):
    threads: int
    options: dict[str, Any]  # given to LLM
    rounds: list[Round]


class Results(TypedDict):
    format_version: int
    cpu: str
    rows: dict[str, Record]


def cpu_name() -> str:
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()  # Arm kernels give no name


def load(path: Path) -> Results:
    if not path.exists():
        return {"format_version": FORMAT_VERSION, "cpu": cpu_name(), "rows": {}}
    try:
        results: Results = json.loads(path.read_text())
        if results["format_version"] == FORMAT_VERSION:
            return results
    except ValueError, KeyError, TypeError:
        pass
    raise KpError(f"{path} holds no results of format {FORMAT_VERSION}; give another --results file.")


def save(results: Results, path: Path) -> None:
    draft = path.with_name(f"{path.name}.tmp")  # an interrupt must not cost the rows already there
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def ratio(rounds: list[Round]) -> float:
    """kp over the best peer. Ratios are taken within a round, since the machine drifts between them."""
    return median(one["kp"] / max(one["peers"].values()) for one in rounds)


def _measured(results: Results) -> list[tuple[Row, list[Round]]]:
    return [(row, results["rows"][row.name]["rounds"]) for row in ROWS if row.name in results["rows"]]


def _setting(results: Results) -> str:
    threads = sorted({record["threads"] for record in results["rows"].values()})
    return f"{results['cpu']}, {' or '.join(map(str, threads))} threads"


def _speed(samples: list[float]) -> str:
    if not samples:
        return ""
    speed = median(samples)
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def table(results: Results) -> str:
    measured = _measured(results)
    peers = list(dict.fromkeys(peer for _, rounds in measured for one in rounds for peer in one["peers"]))
    lines = [
        ["Model", "Work", *peers, "kp", "Share of ceiling", "Over the best peer", "Target"],
        ["---", "---", *["--:"] * (len(peers) + 4)],
    ]
    for row, rounds in measured:
        speeds = [_speed([one["peers"][peer] for one in rounds if peer in one["peers"]]) for peer in peers]
        speeds.append(_speed([one["kp"] for one in rounds]))
        share = median(one["kp"] / one["ceiling"] for one in rounds)
        target = f"{row.target}x" if ratio(rounds) >= row.target else f"{row.target}x, missed"
        lines.append([row.model, row.work, *speeds, f"{share:.0%}", f"**{ratio(rounds):.2f}x**", target])
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"Tokens a second on {_setting(results)}; medians over rounds.\n\n{body}"


def chart(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    measured = _measured(results)
    names, targets = [row.name for row, _ in measured], [row.target for row, _ in measured]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [ratio(rounds) for _, rounds in measured], color="#2f6fb0", label="kp")
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.scatter(targets, names, marker="|", s=220, linewidths=2, color="#d9730d", label="target")
    axes.axvline(1, color="#999999", linestyle="--", label="best peer", zorder=0)
    axes.set(xlabel="Speed over the best peer", title=_setting(results), ylim=(len(names) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kp"}):  # small, and the same bytes each time
        figure.savefig(path, format="svg", metadata={"Date": None})
