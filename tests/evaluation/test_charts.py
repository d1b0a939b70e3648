import pytest

from classifiers.reporting.charts import HEIGHT, TOP, line_chart


def loss_chart(values):
    return line_chart("Loss", "iteration", {"loss": list(enumerate(values))}, clip=True)


def drawn_values(chart):
    top = float(chart.y_ticks[-1][1])
    return [top * (1 - (y - TOP) / HEIGHT) for _, y in chart.lines["loss"]]


def test_a_steep_fall_is_drawn_whole():
    losses = [2.3, 0.9, 0.15] + [0.02] * 20
    chart = loss_chart(losses)
    assert chart.peak is None and min(y for _, y in chart.lines["loss"]) >= TOP
    assert drawn_values(chart) == pytest.approx(losses, abs=0.01)


def test_a_spike_leaves_the_top_and_its_height_is_stated():
    losses = [2.3, 80, 60] + [0.5] * 20
    chart = loss_chart(losses)
    assert chart.peak == "80" and chart.y_ticks[-1][1] == "2.5"
    assert drawn_values(chart) == pytest.approx(losses, abs=0.01)
