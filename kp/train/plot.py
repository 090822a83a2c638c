"""The loss of one run, or of several together."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from kp.train.folder import Record


def draw(runs: Sequence[tuple[str, list[Record]]]) -> bytes:
    """A PNG. With several runs, a second panel has each one's held-out loss against the first one's."""
    figure = Figure((11 if runs[1:] else 6.5, 4), layout="constrained")
    losses, *gaps = figure.subplots(1, 2 if runs[1:] else 1, squeeze=False)[0]
    losses.set(xlabel="Step", ylabel="Nats a token", title="Training loss (lines) and held-out loss (dots)")
    base = _held_out(runs[0][1])
    for index, (name, records) in enumerate(runs):
        colour, held = f"C{index}", _held_out(records)
        width = max(len(records) // 50, 1)  # steps in a point, since one batch's loss is noisy
        points = np.array([(record["step"], record["loss"]) for record in records]).reshape(-1, 2)
        means = [part.mean(0) for part in np.split(points, range(width, len(points), width)) if len(part)]
        losses.plot(*np.reshape(means, (-1, 2)).T, color=colour, linewidth=1, label=name)
        losses.plot([*held], [*held.values()], "o", color=colour, markersize=4)
        for panel in gaps:
            steps = [step for step in held if step in base]
            panel.plot(
                steps, [100 * (held[s] / base[s] - 1) for s in steps], "o-", color=colour, markersize=4
            )
            panel.set(xlabel="Step", ylabel="Percent", title=f"Held-out loss above that of {runs[0][0]}")
    losses.legend()
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _held_out(records: list[Record]) -> dict[int, float]:
    return {record["step"]: record["held_out_loss"] for record in records if "held_out_loss" in record}
