"""The commands that score or show a dataset, for numbers, several outputs and unknown labels."""

import json
import re
import shutil

import numpy as np
import pytest
from sklearn import metrics

from tests.deploy.shades import DATASET, known_rows, shades  # noqa: F401
from tests.helpers import Runs, read_rows, succeeds, write

NET = ["model.model.options.width=8", "dataloader.image_size=16", "train.max_iter=12"]
NET += ["optimizer.lr=0.1", "train.eval_period=4"]
NUMBER = ["number_column=weight"]
SEVERAL = [*NUMBER, "label_column=[kind,spot]"]


def keys(options):
    return [f"{DATASET}.{option}" for option in options]


@pytest.fixture
def run(shades, tmp_path):  # noqa: F811
    runs = Runs(shades, tmp_path)
    yield runs.new("run", "demo")
    runs.close()


def mae_of(rows, prefix=""):
    pairs = [(row[f"{prefix}label"], row[f"{prefix}prediction"]) for row in rows]
    return metrics.mean_absolute_error(*np.array([p for p in pairs if p[0]], float).T)


@pytest.mark.parametrize(
    "options, metric, choose",
    [
        (NUMBER, "mae", min),
        (SEVERAL, "mean_skill", max),
        pytest.param(SEVERAL, "outputs/weight/rmse", min, marks=pytest.mark.slow),
    ],
)
def test_the_best_checkpoint_goes_by_the_stated_measure(run, options, metric, choose):
    run.train(*NET, *keys(options), *[f"train.best_metric={metric}"] * ("/" in metric))
    assert f"the {'lowest' if choose is min else 'highest'} {metric}" in run.output
    best = choose((line for line in run.metrics if metric in line), key=lambda line: line[metric])
    assert run.checkpoint("model_best.pth")["iteration"] == best["iteration"]

    prefix = "weight_" if "outputs" in run.scores else ""
    scores = run.scores["outputs"]["weight"] if prefix else run.scores
    assert scores["mae"] == pytest.approx(mae_of(run.predictions, prefix), rel=1e-4)
    labels = {row["path"]: row[f"{prefix}label"] for row in run.predictions}
    paths, cells = known_rows(run.runs.data, "weight")
    assert [float(labels[path]) for path in paths] == list(map(float, cells))
    page = (run.folder / "report.html").read_text()
    assert "Predicted against true" in page and 'class="heatmap"' in page


def test_a_number_has_no_probabilities(run):
    error = run.refused(*NET, *keys(NUMBER), "dataloader.evaluator.probabilities=true")
    assert "only numbers, which have no probabilities" in error


def test_cross_validation_pools_each_output(run):
    succeeds("cross-validate", "--folds", 2, *run.arguments(*NET, *keys(SEVERAL)))
    results = json.loads((run.folder / "cross_validation.json").read_text())
    of_folds = [fold["outputs"]["weight"]["mae"] for fold in results["folds"]]
    assert results["mean"]["outputs/weight/mae"] == pytest.approx(np.mean(of_folds))
    pooled = results["pooled"]["outputs"]["weight"]
    assert pooled["mae"] == pytest.approx(mae_of(run.predictions, "weight_"), rel=1e-4)
    assert (len(run.predictions), pooled["num_images"]) == (96, 80)
    assert len(read_rows(run.folder / "suspects.csv")) == 3 * (80 + 50)

    # As corrections, the suspects repeat the labels that the images have.
    table = f"corrections={run.folder / 'suspects.csv'}"
    assert checked(run.runs.data, run.folder, *SEVERAL, table) == checked(
        run.runs.data, run.folder, *SEVERAL
    )


def checked(root, folder, *options):
    succeeds("check", root, *options, "--json", folder / "check.json")
    findings = json.loads((folder / "check.json").read_text())
    return {key: findings[key] for key in ("classes", "columns", "imbalance", "conflicts")}


def test_the_check_counts_each_column(shades, tmp_path):  # noqa: F811
    findings = checked(shades, tmp_path, *SEVERAL)
    rows = read_rows(shades / "train.csv") + read_rows(shades / "val.csv")
    weights = [float(row["weight"]) for row in rows if row["weight"]]
    assert findings["columns"]["weight"]["max"] == max(weights)
    counts = {name: sum(splits.values()) for name, splits in findings["classes"].items()}
    assert counts["weight=5200 to under 5300"] == sum(5200 <= weight < 5300 for weight in weights)
    assert counts["kind=b"] == sum(row["kind"] == "b" for row in rows)
    assert counts["spot unknown"] == findings["columns"]["spot"]["num_unknown"] == 26
    assert checked(shades, tmp_path, *NUMBER)["imbalance"] is None


def test_copies_conflict_only_where_both_labels_are_known(shades, tmp_path):  # noqa: F811
    root = shutil.copytree(shades, tmp_path / "data")
    for number, name in ((3, "unknown"), (4, "other")):
        shutil.copy(root / f"images/train{number}.png", root / f"images/{name}.png")
    table = (root / "train.csv").read_text()
    kind = read_rows(root / "train.csv")[3]["kind"]
    write(root / "train.csv", f"{table}\nimages/unknown.png,,{kind},\nimages/other.png,1.5,,")
    (conflict,) = checked(root, tmp_path, *SEVERAL)["conflicts"]
    assert str(root / "images/other.png") in conflict


def test_the_preview_names_the_labels_of_both_mixed_images(run, tmp_path):
    arguments = run.arguments(*NET, *keys(SEVERAL), "model.mixup=50")
    succeeds("preview", "--output", tmp_path / "preview.html", *arguments)
    first = re.search("<figcaption>(.*?)</figcaption>", (tmp_path / "preview.html").read_text())[1]
    labels = re.findall(r"<b>(.*?)</b> (\d+)%", first)
    assert len(labels) == 2 and sum(int(share) for _, share in labels) == 100
    rows = read_rows(run.runs.data / "train.csv")
    cells = {
        (row["kind"] or "unknown", row["weight"].removesuffix(".0") or "unknown") for row in rows
    }
    for text, _ in labels:
        values = dict(item.split(": ") for item in text.split(", "))
        assert (values["kind"], values["weight"]) in cells


@pytest.mark.slow
def test_two_processes_give_the_scores_of_one(run):
    run.train(*NET, *keys(SEVERAL))
    two = run.sibling("two")
    weights = f"train.init_checkpoint={run.folder / 'model_final.pth'}"
    two.spawn("--eval-only", "--num-gpus", "2", *NET, *keys(SEVERAL), weights)
    for name, scores in run.scores["outputs"].items():
        expected = {key: value for key, value in scores.items() if isinstance(value, int | float)}
        assert {key: two.scores["outputs"][name][key] for key in expected} == pytest.approx(
            expected, rel=1e-4
        )
