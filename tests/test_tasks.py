"""A task is one file and one line in the registry, and no other code needs to know its name."""

import ast
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

from classifiers import Predictor
from classifiers.inference.loop import run_batches
from classifiers.tasks import TASKS, MultiLabel
from classifiers.tasks.metrics import Counts
from classifiers.tasks.multi_label import MultiLabelPredictions
from tests.helpers import ROOT, succeeds

# These read label files, and so find out which task a dataset has.
LABEL_READERS = ("data/layouts/", "data/tables/", "data/index/", "data/datasets/image_dataset.py")
# These describe a table's columns, and convert and correct their cells by the kind of column.
LABEL_READERS += ("checkpoint/targets.py", "data/datasets/target_")


def names_a_task(node):
    if isinstance(node, ast.Constant):
        return node.value in TASKS
    names = {name.upper() for name in TASKS} | {task.__name__ for task in TASKS.values()}
    return getattr(node, "id", getattr(node, "attr", None)) in names


def test_only_tasks_and_label_readers_branch_on_a_task():
    package, branches = ROOT / "classifiers", []
    for file in package.rglob("*.py"):
        if not (name := file.relative_to(package).as_posix()).startswith(
            ("tasks/", *LABEL_READERS)
        ):
            for node in ast.walk(ast.parse(file.read_text())):
                is_isinstance = (
                    isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
                )
                is_test = is_isinstance or isinstance(node, ast.Compare | ast.MatchValue)
                if is_test and any(map(names_a_task, ast.walk(node))):
                    branches.append(f"{name}:{node.lineno}")
    for file in package.rglob("*.html"):
        branches += [file.name for task in TASKS if task in file.read_text()]
    assert not branches


@dataclass(kw_only=True)
class TopTwoPredictions(MultiLabelPredictions):
    TITLES: ClassVar = {"coverage": "label among the two"} | MultiLabelPredictions.TITLES
    PROGRESS_TITLES: ClassVar = {"coverage": "covered"}

    def summary(self):
        return super().summary() | {"coverage": (self.labels & self.predicted).any(1).mean()}


class TopTwo(MultiLabel):
    """Learns with a squared error, and always predicts two classes."""

    name, best_metric, predictions_type = "top_two", "coverage", TopTwoPredictions

    def losses(self, logits, targets, class_weights=None, smoothing=0.0):
        return (logits.float().softmax(1) - targets).square().sum(1)

    def decisions(self, probabilities, thresholds=None):
        mask = torch.zeros_like(probabilities, dtype=torch.bool)
        return mask.scatter(1, probabilities.topk(2).indices, True)


def test_a_registered_task_trains_evaluates_and_predicts(run, digits, monkeypatch):
    monkeypatch.setitem(TASKS, TopTwo.name, TopTwo)
    run.train("model.task=top_two", "train.max_iter=8")
    rows = [
        (row["label"], MultiLabelPredictions.parse_cell(row["prediction"]))
        for row in run.predictions
    ]
    assert all(len(predicted) == 2 for _, predicted in rows)
    coverage = sum(label in predicted for label, predicted in rows) / len(rows)
    assert (run.scores["task"], run.scores["coverage"]) == ("top_two", pytest.approx(coverage))
    assert "the highest coverage" in run.output and f"covered {coverage:.1%}" in run.output
    assert "label among the two" in (run.folder / "report.html").read_text()
    assert "could be noise" in succeeds("compare", run.folder, run.folder)

    predictor = Predictor(run.folder / "model_final.pth", run.config, device="cpu")
    (result,) = predictor(digits / run.predictions[0]["path"])
    assert set(result.labels) == rows[0][1]


def test_precision_recall_and_f1_equal_scikit_learns():
    decisions, truth = torch.rand(2, 40, 5, generator=torch.Generator().manual_seed(0)) > 0.6
    decisions[:, :2], truth[:, 1:3] = False, False  # every way of dividing by zero
    counts = Counts.of_masks(decisions, truth)
    for average, scores in ((None, counts), ("micro", counts.total())):
        expected = precision_recall_fscore_support(
            truth, decisions, average=average, zero_division=0
        )
        for score, reference in zip((scores.precision, scores.recall, scores.f1), expected):
            assert score == pytest.approx(reference)


def test_the_inference_loop_leaves_gradients_on_between_batches():
    for _, had_gradients in run_batches(lambda _: torch.is_grad_enabled(), range(2)):
        assert had_gradients is False and torch.is_grad_enabled()
