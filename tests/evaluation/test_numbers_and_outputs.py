"""The scores, tables and pages of numbers, several outputs and partly unknown labels."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from classifiers import ClassificationAcc
from classifiers.checkpoint import Calibration, Target
from classifiers.engine.cross_validation.pooling import pool_and_rank
from classifiers.engine.hooks.advice import troubles
from classifiers.engine.hooks.tracking import _scores_in
from classifiers.engine.trackers.outgoing import without_images
from classifiers.evaluation import accuracy, score_store
from classifiers.evaluation.custom_metrics import custom_entries
from classifiers.reporting import charts
from classifiers.reporting.report import write_report
from classifiers.tasks.label_groups import number_groups
from classifiers.utils.files import write_json
from tests.helpers import read_rows, refused, succeeds

GRADE = Target("grade", "regression", mean=20, std=4, is_whole=True, lowest=12, highest=28)
TARGETS = [GRADE, Target("<kind>", "single_label", ("a", "b", "c")), Target("rust", "multi_label")]


def scored(logits, labels, task, targets=(), calibration=None, **options):
    classes = [name for target in targets for name in target.logit_names]
    evaluator = ClassificationAcc(classes, task, targets=targets, **options)
    evaluator.calibration = calibration or Calibration()
    for batch in zip(*(torch.tensor(a).float().split(32) for a in (logits, labels))):
        evaluator.process((None, batch[1]), batch[0])
    evaluator.evaluate()
    return evaluator.predictions


def made_up(noise=0.7, count=200, seed=1):
    """Logits and labels of `TARGETS`. A third of the labels are unknown, whatever the `seed`."""
    rng = np.random.default_rng(0)
    labels = np.stack([rng.integers(*ends, count) for ends in ((14, 27), (0, 3), (0, 2))], 1)
    exact = np.c_[(labels[:, 0] - 20) / 4, 2 * np.eye(3)[labels[:, 1]], 2 * labels[:, 2] - 1]
    logits = exact + noise * np.random.default_rng(seed).normal(size=exact.shape)
    return logits.round(1), np.where(rng.random(labels.shape) < 1 / 3, np.nan, labels)


def of_grades(logits, labels, target=GRADE, **options):
    known = ~np.isnan(labels[:, 0])
    return scored(logits[known, :1], labels[known, :1], "regression", [target], **options)


def saved(predictions, folder, task):
    folder.mkdir()
    results = predictions.summary() | predictions.details() | {"task": task}
    write_json(folder / "eval.json", results)
    predictions.write(folder / "predictions.csv")
    write_report(folder, results, [], predictions, None)
    assert not custom_entries(results, type(predictions))
    return folder


def expected_of_grades(logits, labels):
    known = ~np.isnan(labels[:, 0])
    true, predicted = labels[known, 0], 20 + 4 * logits[known, 0]
    grades = predicted.round().clip(12, 28)
    return {
        "mae": metrics.mean_absolute_error(true, predicted),
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "r2": metrics.r2_score(true, predicted),
        "spearman": stats.spearmanr(true, predicted).statistic,
        "quadratic_kappa": metrics.cohen_kappa_score(
            true, grades, labels=range(12, 29), weights="quadratic"
        ),
        "num_images": known.sum(),
    }


def assert_has(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_scores_of_a_number_are_scikit_learns_and_scipys():
    found = of_grades(*made_up())
    assert_has(found.summary(), expected_of_grades(*made_up()))
    interval = stats.ttest_1samp(abs(found.errors), 0).confidence_interval()
    assert found.details()["mae_ci95"] == pytest.approx(list(interval))
    fractional = of_grades(*made_up(), Target("grade", "regression", mean=20, std=4))
    assert "quadratic_kappa" not in fractional.summary()


@pytest.mark.parametrize(
    "logits, labels, undefined",
    [
        ([0.5], [3], {"r2", "spearman"}),
        ([0.5, 1, 2], [20, 20, 20], {"r2", "spearman"}),
        ([0, 0, 0], [19, 20, 21], {"spearman"}),
        ([0, math.inf, 1], [19, 20, 21], {"mae", "rmse", "r2", "spearman", "quadratic_kappa"}),
    ],
)
def test_undefined_scores_of_a_number_are_null(tmp_path, logits, labels, undefined):
    found = scored(np.c_[logits], np.c_[labels], "regression", [GRADE])
    scores = json.loads((saved(found, tmp_path / "run", "regression") / "eval.json").read_text())
    assert {name for name in found.TITLES if scores.get(name, 0) is None} == undefined


def test_the_tables_and_the_report_of_a_number(tmp_path):
    found = of_grades(*made_up(), calibration=Calibration(coverage=0.9, margins=[4.1]))
    folder = saved(found, tmp_path / "run", "regression")
    rows = read_rows(folder / "predictions.csv")
    assert list(rows[0]) == ["path", "label", "prediction", "low", "high"]
    inside = [float(row["low"]) <= float(row["label"]) <= float(row["high"]) for row in rows]
    assert_has(found.summary(), {"interval_coverage": np.mean(inside), "interval_width": 8.2})
    suspects = read_rows(folder / "suspects.csv")
    errors = [float(row["prediction"]) - float(row["label"]) for row in suspects]
    assert [float(row["error"]) for row in suspects] == pytest.approx(errors, abs=1e-4)
    assert np.diff(np.abs(errors)).max() < 1e-4
    page = (folder / "report.html").read_text()
    assert page.count("<circle") == len(rows) and "Largest errors" in page
    assert f'<figure title="{suspects[0]["path"]}">' in page and "Confidence" not in page


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (accuracy, score_store):
        monkeypatch.setattr(module, "BLOCK", 100)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_each_output_is_scored_on_its_known_labels(small_blocks, is_pooled):
    logits, labels = made_up()
    found = scored(logits, labels, "multi_output", TARGETS)
    if is_pooled:
        folds = [scored(logits[n::2], labels[n::2], "multi_output", TARGETS) for n in (0, 1)]
        for number, fold in enumerate(folds):
            fold.indices = 2 * fold.indices + number
        whole, found = found, pool_and_rank(folds)
        assert [found.cells(n) for n in range(200)] == [whole.cells(n) for n in range(200)]
    grade, kind, rust = found.details()["outputs"].values()
    assert_has(grade, expected_of_grades(logits, labels))

    known = ~np.isnan(labels[:, 1])
    true, probabilities = labels[known, 1], torch.tensor(logits[known, 1:4]).softmax(1).numpy()
    expected = {
        "accuracy": metrics.accuracy_score(true, probabilities.argmax(1)),
        "skill": metrics.balanced_accuracy_score(true, probabilities.argmax(1), adjusted=True),
        "loss": metrics.log_loss(true, probabilities),
    }
    assert_has(kind, expected)
    expected = metrics.roc_auc_score(true, probabilities, multi_class="ovr")
    assert kind["roc_auc"] == pytest.approx(expected, abs=1e-3)  # rounding breaks some ties

    known = ~np.isnan(labels[:, 2])
    true, score = labels[known, 2], logits[known, 4]
    expected = {
        "roc_auc": metrics.roc_auc_score(true, score),
        "average_precision": metrics.average_precision_score(true, score),
        "accuracy": metrics.accuracy_score(true, score > 0),
        "f1": metrics.f1_score(true, score > 0),
        "precision": metrics.precision_score(true, score > 0),
        "recall": metrics.recall_score(true, score > 0),
        "specificity": metrics.recall_score(true, score > 0, pos_label=0),
    }
    assert_has(rust, expected)
    skills = (
        grade["r2"],
        kind["skill"],
        (rust["average_precision"] - true.mean()) / (1 - true.mean()),
    )
    assert found.summary()["mean_skill"] == pytest.approx(np.mean(skills))


def test_the_tables_and_the_report_of_several_outputs(tmp_path):
    logits, labels = made_up()
    labels[:, 2] = np.nan
    found = scored(logits, labels, "multi_output", TARGETS, probabilities=True)
    folder = saved(found, tmp_path / "run", "multi_output")
    outputs = json.loads((folder / "eval.json").read_text())["outputs"]
    assert (outputs["rust"]["num_images"], outputs["rust"]["roc_auc"]) == (0, None)
    mean = (outputs["grade"]["skill"] + outputs["<kind>"]["skill"]) / 2
    assert found.summary()["mean_skill"] == pytest.approx(mean)

    rows = read_rows(folder / "predictions.csv")
    assert [not row["grade_label"] for row in rows] == np.isnan(labels[:, 0]).tolist()
    assert [row["<kind>_prediction"] for row in rows] == [
        "abc"[n] for n in logits[:, 1:4].argmax(1)
    ]
    suspects = read_rows(folder / "suspects.csv")
    assert len(suspects) == (~np.isnan(labels)).sum()
    for suspect, name in zip(suspects, ["grade", "<kind>"] * 2):
        label = rows[int(suspect["path"])][f"{name}_label"]
        assert (suspect["output"], suspect["label"]) == (name, label)
    found.write_probabilities(tmp_path / "probabilities.csv")
    first = read_rows(tmp_path / "probabilities.csv")[0]
    assert [title for title in first if "grade" in title] == ["grade_label"]
    assert float(first["probability_rust"]) == pytest.approx(1 / (1 + np.exp(-logits[0, 4])), 1e-4)

    page = (folder / "report.html").read_text()
    assert page.count('<details class="output"') == 2 and "no image has a known label" in page
    assert "<kind>" not in page and "&lt;kind&gt;" in page


def with_unknown_flags(seed=1):
    rng = np.random.default_rng(0)
    truth, unknown = rng.random((2, 200, 11)) < 0.3
    logits = (2 * truth - 1 + 2 * np.random.default_rng(seed).normal(size=truth.shape)).round()
    return logits, np.where(unknown, np.nan, truth)


def test_unknown_labels_count_in_no_multi_label_score(small_blocks):
    logits, labels = with_unknown_flags()
    known = ~np.isnan(labels)
    found = scored(logits, labels, "multi_label")
    scores = found.summary() | found.details()
    for true, score, rows, ours in zip(labels.T, logits.T, known.T, scores["per_class"].values()):
        true, score = true[rows], score[rows]
        expected = {
            "roc_auc": metrics.roc_auc_score(true, score),
            "average_precision": metrics.average_precision_score(true, score),
            "f1": metrics.f1_score(true, score > 0),
            "specificity": metrics.recall_score(true, score > 0, pos_label=0),
        }
        assert_has(ours, expected)
    expected = {
        "f1_micro": metrics.f1_score(labels[known], logits[known] > 0),
        "exact_match": (((logits > 0) == labels) | ~known).all(1).mean(),
        "loss": metrics.log_loss(labels[known], 1 / (1 + np.exp(-logits[known]))),
        "num_unknown_labels": (~known).sum(),
    }
    assert_has(scores, expected)
    changed = scored(np.where(known, logits, 9), labels, "multi_label")
    assert changed.summary() | changed.details() == scores
    assert (changed.most_disputed() == found.most_disputed()).all()


def test_a_tie_for_last_place_leaves_out_unknown_labels():
    found = scored([[2], [-math.inf], [1], [5]], [[1], [1], [0], [math.nan]], "multi_label")
    assert_has(found.summary(), {"roc_auc": 0.5, "mean_average_precision": (1 + 2 / 3) / 2})


def compared(tmp_path, a, b):
    output = succeeds("compare", a, b, "--json", tmp_path / "comparison.json", "--overwrite")
    return output, json.loads((tmp_path / "comparison.json").read_text())


def test_comparing_numbers_is_a_paired_t_test(tmp_path):
    runs = of_grades(*made_up()), of_grades(*made_up(0.4, seed=2))
    a, b = (saved(run, tmp_path / name, "regression") for run, name in zip(runs, "ab"))
    output, result = compared(tmp_path, a, b)
    expected = stats.ttest_rel(abs(runs[1].errors), abs(runs[0].errors))
    assert result["p_value"] == pytest.approx(expected.pvalue, rel=1e-3)
    assert result["difference_ci95"] == pytest.approx(list(expected.confidence_interval()), 1e-4)
    assert "B is better by more than noise" in output
    assert "could be noise" in succeeds("compare", a, a)

    logits, labels = made_up()
    other = of_grades(logits, labels.clip(0, 20), Target("age", "regression"))
    error = refused("compare", a, saved(other, tmp_path / "age", "regression"))
    assert "predicts 'grade' and the other 'age'" in error


def test_comparing_several_outputs_takes_those_in_common(tmp_path):
    logits, labels = made_up(0.3, seed=2)
    runs = (
        scored(*made_up(1.5), "multi_output", TARGETS),
        scored(logits[:, 1:], labels[:, 1:], "multi_output", TARGETS[1:]),
    )
    a, b = (saved(run, tmp_path / name, "multi_output") for run, name in zip(runs, "ab"))
    output, result = compared(tmp_path, a, b)
    assert list(result["not_compared"]) == ["grade"] and "mean skill" not in output
    for name in ("<kind>", "rust"):
        scores = runs[0].summary()["outputs"][name]
        expected = {"accuracy_a": scores["accuracy"], "num_images": scores["num_images"]}
        assert_has(result["outputs"][name], expected)
    assert output.count("B is better by more than noise") == 2


def test_comparing_ignores_unknown_labels(tmp_path):
    logits, labels = with_unknown_flags()
    a, b = (
        saved(
            scored(np.where(np.isnan(labels), n, logits), labels, "multi_label"),
            tmp_path / str(n),
            "multi_label",
        )
        for n in (-9, 9)
    )
    result = compared(tmp_path, a, b)[1]
    assert (result["num_images"], result["difference"], result["classes"]) == (200, 0, {})
    assert result["accuracy_a"] == json.loads((a / "eval.json").read_text())["exact_match"] > 0


def test_advice_names_the_output_that_was_not_learnt():
    logits, labels = made_up(0.3)
    assert not list(troubles([], scored(logits, labels, "multi_output", TARGETS)))
    logits[:, 0] = 0
    (advice,) = troubles([], scored(logits, labels, "multi_output", TARGETS))
    assert "near chance: for the output 'grade', its R² is" in advice


@pytest.mark.parametrize("scale, shift", [(1, 0), (1e-4, 0), (3e6, 0), (1, -50), (1, 1990)])
def test_numbers_of_any_size_fall_into_one_range_each_and_onto_the_chart(scale, shift):
    values = (np.arange(101) / 100 * scale + shift).astype(np.float32)
    groups = number_groups(values)
    assert 5 <= len(groups) <= 13 and (sum(groups.values()) == 1).all()
    for name, mask in groups.items():
        low, high = map(np.float32, name.split(" to under "))
        assert low <= values[mask].min() and values[mask].max() < high
    chart = charts.scatter_chart(values, values[::-1])
    assert 0 < np.min(chart.dots) < 20 and charts.SQUARE - 20 < np.max(chart.dots) < charts.SQUARE
    texts = [text for _, text in chart.ticks]
    assert len(set(texts)) == len(texts) >= 2 and max(map(len, texts)) <= 7


def test_a_tracker_gets_the_scores_of_each_output(tmp_path):
    folder = saved(scored(*made_up(), "multi_output", TARGETS), tmp_path / "run", "multi_output")
    results = json.loads((folder / "eval.json").read_text())
    sent = _scores_in(results, "final")
    assert sent["final/outputs/grade/mae"] == results["outputs"]["grade"]["mae"]
    assert "Predicted against true" in without_images((folder / "report.html").read_text())
