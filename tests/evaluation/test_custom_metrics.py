"""A user's metrics reach the progress line, the report and `compare`."""

import json

import pytest
from detectron2.evaluation import DatasetEvaluator

from classifiers import ClassificationAcc
from tests.helpers import TINY, succeeds, write


def results(num_seen):
    return {"cost <b>": num_seen / 8, "by_site": {"north": 0.625}, "note": "plain text"}


class Cost(DatasetEvaluator):
    def reset(self):
        self.num_seen = 0

    def process(self, inputs, outputs):
        self.num_seen += len(outputs)

    def evaluate(self):
        return results(self.num_seen)


class AccuracyWithCost(ClassificationAcc):
    def evaluate(self):
        return super().evaluate() | results(len(self.predictions))


@pytest.mark.parametrize(
    "evaluator", ["L(Cost)()", "[L(ClassificationAcc)(), L(Cost)()]", "L(AccuracyWithCost)()"]
)
def test_a_custom_metric_is_shown_everywhere(evaluator, run, tmp_path):
    lines = [
        TINY.read_text(),
        "from classifiers import ClassificationAcc",
        f"from {__name__} import AccuracyWithCost, Cost",
        f"dataloader.evaluator = {evaluator}",
    ]
    run.config = write(tmp_path / "custom.py", "\n".join(lines))
    run.train("train.max_iter=4", "train.eval_period=2")
    cost, has_builtin = run.scores["cost <b>"], evaluator != "L(Cost)()"

    (progress,) = (line for line in run.output.splitlines() if "iter 4/4" in line)
    assert f"cost <b> {cost:.4g}" in progress and "by_site/north 0.625" in progress
    assert ("top-1" in progress) == has_builtin

    page = (run.folder / "report.html").read_text()
    assert f"<b>{cost:.4g}</b>cost &lt;b&gt;" in page and "cost <b>" not in page
    assert "<b>0.625</b>by_site/north" in page and "<b>plain text</b>note" in page
    assert page.count("by_site/north") > 1  # its curve

    other = tmp_path / "other"
    write(other / "eval.json", json.dumps(run.scores | {"by_site": {"north": 0.5, "south": 2}}))
    if has_builtin:
        write(other / "predictions.csv", (run.folder / "predictions.csv").read_bytes())
    output = succeeds("compare", run.folder, other, "--json", tmp_path / "comparison.json")
    assert "by_site/north: 0.625 -> 0.5 (-0.125)" in output and "south: none -> 2" in output
    assert ("McNemar" in output) == has_builtin
    compared = json.loads((tmp_path / "comparison.json").read_text())["custom_metrics"]
    assert list(compared) == ["cost <b>", "by_site/north", "by_site/south"]


def test_builtin_results_are_not_taken_for_custom_ones(trained):
    assert "Custom metrics" not in succeeds("compare", trained.folder, trained.folder)
