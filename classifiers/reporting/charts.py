"""Computes the coordinates of the report's charts, which a template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from classifiers.tasks.label_groups import round_step

LEFT, TOP, WIDTH, HEIGHT = 56, 12, 286, 150
SQUARE = 286  # the side of a scatter chart
_MAX_POINTS, _MAX_DOTS, _FEW_VALUES = 400, 2000, 12
Points = Sequence[tuple[float, float]] | np.ndarray


@dataclass
class Chart:
    """A chart in SVG coordinates. Each tick is a position and its label."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    peak: str | None  # the highest value, if it lies above the top of the chart
    y_label: str = ""
    marks: dict[str, tuple[float, float]] = field(default_factory=dict)  # a point on each line


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    y_format: str = "{:.3g}",
    unit: bool = False,
    clip: bool = False,
    y_label: str = "",
    marks: Mapping[str, tuple[float | None, float | None]] | None = None,
) -> Chart | None:
    """Lays out a chart with a line for each series. Returns None if there is nothing to draw.

    Args:
        unit: both axes show proportions, from 0 to 1.
        clip: let a few outliers leave the top of the chart, rather than flatten all other values.
            The very first value is never treated as an outlier.
        marks: for a line's name, a point to circle.
    """
    arrays = {name: np.array(points, float).reshape(-1, 2) for name, points in series.items()}
    arrays = {name: points[np.isfinite(points).all(1)] for name, points in arrays.items()}
    arrays = {name: _downsampled(points) for name, points in arrays.items() if len(points)}
    if not arrays:
        return None
    xs, ys = np.concatenate(list(arrays.values())).T
    x_ticks = _ticks(1 if unit else max(xs.max(), 5))
    y_ticks = _ticks(1 if unit else ys.max())
    typical_top = max(3 * np.quantile(ys, 0.8), ys[0])
    clipped = clip and ys.max() > 2 * typical_top > 0
    if clipped:
        y_ticks = _ticks(typical_top)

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
        {
            name: (x_at(x), y_at(y))
            for name, (x, y) in (marks or {}).items()
            if x is not None and y is not None
        },
    )


@dataclass
class Scatter:
    """Predicted against true values in SVG coordinates. Both axes have the same ticks.

    Attributes:
        ticks: each tick's distance from the origin, and its label.
        dots: each dot's distance from the origin, to the right and upwards.
        margin: the distance of each edge of the prediction interval from the diagonal.
        is_jittered: the dots are spread sideways, since the labels have only a few values.
    """

    ticks: list[tuple[float, str]]
    dots: list[tuple[float, float]]
    margin: float | None
    is_jittered: bool


def scatter_chart(
    labels: np.ndarray, predicted: np.ndarray, margin: float | None = None
) -> Scatter | None:
    """Lays out a dot for each image, or for a random sample of very many images."""
    pairs = np.stack([labels, predicted], 1).astype(float)
    if not len(pairs := pairs[np.isfinite(pairs).all(1)]):
        return None
    random, distinct = np.random.default_rng(0), np.unique(pairs[:, 0])
    if len(pairs) > _MAX_DOTS:
        pairs = random.choice(pairs, _MAX_DOTS, replace=False)
    if is_jittered := 1 < len(distinct) <= min(_FEW_VALUES, len(pairs) / 4):
        pairs[:, 0] += random.uniform(-0.15, 0.15, len(pairs)) * np.diff(distinct).min()
    span = np.ptp(pairs) or 1.0
    low, high = pairs.min() - 0.03 * span, pairs.max() + 0.03 * span
    step, scale = round_step(high - low, 6), SQUARE / (high - low)
    ticks = np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step
    return Scatter(
        [(round((tick - low) * scale, 1), _tick_text(tick, step)) for tick in ticks.tolist()],
        [(x, y) for x, y in ((pairs - low) * scale).round(1).tolist()],
        None if margin is None else round(margin * scale, 1),
        is_jittered,
    )


def _tick_text(value: float, step: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if step >= unit / 10 and abs(value) >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:.9g}"


def _downsampled(points: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, min(len(points), _MAX_POINTS))
    return np.array([part.mean(0) for part in parts])


def _ticks(high: float) -> list[float]:
    """Returns round values that cover 0 to `high` in at most five steps."""
    step = round_step(high, 5)
    return [step * n for n in range(max(math.ceil(high / step - 1e-6), 1) + 1)]
