"""The coordinates of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

LEFT, TOP, WIDTH, HEIGHT = 56, 12, 286, 150
_MAX_POINTS = 400
Points = Sequence[tuple[float, float]] | np.ndarray


@dataclass
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    peak: str | None  # the highest value, if it is off the top
    y_label: str = ""


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    y_format: str = "{:.3g}",
    unit: bool = False,
    clip: bool = False,
    y_label: str = "",
) -> Chart | None:
    """None if there is nothing to draw.

    Args:
        unit: both axes are shares, from 0 to 1.
        clip: let a few wild values leave the top, rather than flatten all the rest. The
            first value of all is never taken for wild.
    """
    arrays = {
        name: _thinned(np.array(points, float)) for name, points in series.items() if len(points)
    }
    if not arrays:
        return None
    xs, ys = np.concatenate(list(arrays.values())).T
    x_ticks = _ticks(1 if unit else max(xs.max(), 5))
    y_ticks = _ticks(1 if unit else ys.max())
    usual = max(3 * np.quantile(ys, 0.8), ys[0])
    clipped = clip and ys.max() > 2 * usual > 0
    if clipped:
        y_ticks = _ticks(usual)

    def x_at(x: float) -> float:
        return round(LEFT + WIDTH * x / x_ticks[-1], 1)

    def y_at(y: float) -> float:
        return round(TOP + HEIGHT * (1 - min(max(y / y_ticks[-1], -0.02), 100)), 1)

    return Chart(
        title,
        x_label,
        [
            (x_at(x), f"{x:.0%}" if unit else f"{x / 1000:g}k" if x >= 1000 else f"{x:g}")
            for x in x_ticks
        ],
        [(y_at(y), y_format.format(y)) for y in y_ticks],
        {name: [(x_at(x), y_at(y)) for x, y in points] for name, points in arrays.items()},
        y_format.format(ys.max()) if clipped else None,
        y_label,
    )


def _thinned(points: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, min(len(points), _MAX_POINTS))
    return np.array([part.mean(0) for part in parts])


def _ticks(high: float) -> list[float]:
    """Round values that reach from 0 to `high` in at most five steps."""
    rough = (high if high > 0 else 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [step * n for n in range(max(math.ceil(high / step - 1e-6), 1) + 1)]
