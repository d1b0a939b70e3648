import tracemalloc

import numpy as np
import pytest
from sklearn import calibration, metrics

from classifiers.reporting.report import write_report
from classifiers.tasks.metrics import wilson_interval
from classifiers.tasks.single_label import SingleLabelPredictions


def made_up(count, classes, accuracy=0.6):
    rng = np.random.default_rng(0)
    labels = rng.integers(1, classes, count)  # class 0 is only ever predicted
    predicted = np.where(rng.random(count) < accuracy, labels, rng.integers(0, classes, count))
    confidence = rng.uniform(0.2, 1, count).astype(np.float32)
    losses = -np.log(np.where(labels == predicted, confidence, (1 - confidence) / 5))
    names = [f"class {n}" for n in range(classes)]
    paths = list(map(str, range(count)))
    return SingleLabelPredictions(
        indices=np.arange(count),
        paths=paths,
        labels=labels,
        predicted=predicted,
        confidence=confidence,
        losses=losses,
        in_top5=labels == predicted,
        classes=names,
    )


@pytest.mark.parametrize("hits, count", [(0, 1), (0, 20), (20, 20), (7, 25), (38_000, 50_000)])
def test_the_interval_ends_where_the_score_test_rejects(hits, count):
    low, high = wilson_interval(hits, count)
    assert 0 <= low <= hits / count <= high <= 1 and low < high
    for end in (low, high):
        standard_error = (end * (1 - end) / count) ** 0.5
        assert abs(hits / count - end) == pytest.approx(1.959964 * standard_error)


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("count, classes", [(500, 7), (30, 40)])
def test_against_scikit_learn(count, classes):
    found = made_up(count, classes)
    ours, pair = found.summary() | found.details(), (found.labels, found.predicted)
    assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
    expected = metrics.precision_recall_fscore_support(*pair, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "support"), expected):
        assert [row[key] for row in ours["per_class"].values()] == pytest.approx(values)
    matrix = metrics.confusion_matrix(*pair, labels=range(classes))
    assert sorted(found.confusions()) == [(a, b, matrix[a, b]) for a, b in np.argwhere(matrix)]
    accuracy, confidence = calibration.calibration_curve(found.correct, found.confidence, n_bins=15)
    sizes = np.histogram(found.confidence, 15, (0, 1))[0]
    expected = np.average(abs(accuracy - confidence), weights=sizes[sizes > 0])
    assert ours["calibration_error"] == pytest.approx(expected)


@pytest.mark.slow
def test_imagenet_21k_needs_little_memory(tmp_path):
    found = made_up(50_000, 21_000)
    tracemalloc.start()
    page = write_report(tmp_path, found.summary() | found.details(), [], found, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6  # one matrix of counts would take 3.5 GB
    assert page.stat().st_size < 1e6 and "Most confused pairs" in page.read_text()
