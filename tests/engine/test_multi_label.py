"""Several labels an image, from a table to an exported model."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from classifiers import ClassificationAcc, ClassificationNet, Predictor, build_data_loader, evaluate
from classifiers.data import EvalTransform, ImageDataset
from tests.deploy.test_predict import assert_agree
from tests.engine.test_resume import EVERYTHING, stop
from tests.helpers import Runs, encode, read_rows, succeeds, write

COLOURS = ["blue", "green", "red"]
NET = ["model.model.options.width=8", "dataloader.image_size=16", "train.max_iter=100"]
NET += ["optimizer.lr=0.5", "train.eval_period=50"]


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noise with none to three channels lit. Two validation labels are wrong."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 96), ("val", 40)):
        lines = ["file,red,green,blue"]
        for number in range(count):
            lit = (rng.random(3) < [0.5, 0.4, 0.25]).astype(int)
            pixels = (rng.integers(0, 100, (16, 16, 3)) + 150 * lit).astype(np.uint8)
            write(root / f"images/{split}{number}.png", encode(Image.fromarray(pixels), "PNG"))
            lit[0] ^= split == "val" and number < 2
            lines.append(f"images/{split}{number}.png,{','.join(map(str, lit))}")
        write(root / f"{split}.csv", "\n".join(lines))
    return root


@pytest.fixture(scope="module")
def finished(colours, tmp_path_factory):
    return Runs(colours, tmp_path_factory.mktemp("runs")).new("run", "demo").train(*NET)


def assert_scikit_learns(scores, truth, probabilities):
    decided = probabilities > 0.5
    expected = {
        "mean_average_precision": metrics.average_precision_score(truth, probabilities),
        "f1_macro": metrics.f1_score(truth, decided, average="macro"),
        "f1_micro": metrics.f1_score(truth, decided, average="micro"),
        "exact_match": metrics.accuracy_score(truth, decided),
        "loss": metrics.log_loss(truth.ravel(), probabilities.ravel()),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_scores_are_scikit_learns_even_with_ties():
    generator = torch.Generator().manual_seed(0)
    truth = (torch.rand(200, 6, generator=generator) < 0.3).long()
    logits = (2 * truth - 1 + 2 * torch.randn(200, 6, generator=generator)).round()
    loader = build_data_loader(TensorDataset(logits, truth), 32, 0, training=False)
    evaluator = ClassificationAcc(task="multi_label")
    scores = evaluate(ClassificationNet(nn.Identity()), loader, evaluator)
    assert_scikit_learns(scores, truth.numpy(), logits.double().sigmoid().numpy())


def test_the_loss_is_torchs_with_weights_smoothing_and_mixup():
    network, weights = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), [2.0, 1.0, 0.5]
    images, labels = torch.randn(4, 3, 4, 4), torch.tensor([[1, 0, 1], [0] * 3, [1] * 3, [0, 1, 0]])
    settings = dict(class_weights=weights, label_smoothing=0.2, mixup=1.0)
    model, seen = ClassificationNet(network, task="multi_label", **settings), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ours = model((images, labels))
    share = ((seen[0] - images.roll(1, 0)) / (images - images.roll(1, 0))).median()
    targets = 0.1 + 0.8 * (share * labels + (1 - share) * labels.roll(1, 0))
    expected = F.binary_cross_entropy_with_logits(
        network(seen[0]), targets, pos_weight=torch.tensor(weights)
    )
    torch.testing.assert_close(ours, expected)


def test_several_hot_targets_are_refused_under_the_single_label_task():
    net = ClassificationNet(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)))
    images = torch.randn(2, 3, 4, 4)
    assert net((images, torch.tensor([[0.6, 0.4, 0]] * 2))).isfinite()
    with pytest.raises(ValueError, match=r"model\.task=multi_label"):
        net((images, torch.tensor([[1, 1, 0]] * 2)))


def test_a_run_scores_reports_and_suspects(finished, colours):
    assert (
        finished.scores["mean_average_precision"] > 0.9 and finished.scores["exact_match"] == 0.95
    )
    assert "highest mean_average_precision" in finished.output
    assert {"", "green;red"} <= {row["prediction"] for row in finished.predictions}
    suspects = read_rows(finished.folder / "suspects.csv")[:2]
    assert sorted(row["path"].rpartition("/")[2] for row in suspects) == ["val0.png", "val1.png"]
    assert "average precision" in (finished.folder / "report.html").read_text()
    assert finished.checkpoint()["format_version"] == 3


def test_predict_and_the_export_give_the_runs_results(finished, colours, tmp_path):
    final, paths = finished.folder / "model_final.pth", [r["path"] for r in finished.predictions]
    succeeds("predict", final, *paths, "--output", tmp_path / "a.csv", "-k", 2)
    assert_agree(read_rows(tmp_path / "a.csv"), finished.predictions)
    for result, row in zip(Predictor(final)(paths, top_k=1), finished.predictions):
        assert ";".join(result.labels) == row["prediction"] and set(result.labels) <= set(
            result.classes
        )
    assert "[green;red]" in succeeds("predict", final, *paths)

    succeeds("export", final, "--output", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["task"], metadata["format_version"]) == ("multi_label", 3)
    dataset = ImageDataset(colours, "val", EvalTransform(16, crop_ratio=1))
    ((images, truth),) = build_data_loader(dataset, training=False)
    logits = torch.tensor(session.run(None, {"images": images.numpy()})[0])
    assert metadata["class_names"] == COLOURS
    assert_scikit_learns(finished.scores, truth.numpy(), logits.double().sigmoid().numpy())


@pytest.mark.slow
def test_a_resumed_run_is_identical_and_two_processes_score_alike(run, colours):
    run.runs.data = colours
    expected = run.sibling("whole").train(*EVERYTHING)
    stop(run, *EVERYTHING, STOP_AT=11).train("--resume", *EVERYTHING).assert_equals(expected)
    scoring = "--eval-only", "--resume", "dataloader.evaluator.probabilities=true"
    alone = read_rows(run.train(*scoring).folder / "probabilities.csv")
    run.spawn(*scoring, "--num-gpus", 2)
    assert run.predictions == expected.predictions
    for ours, theirs in zip(read_rows(run.folder / "probabilities.csv"), alone, strict=True):
        assert ours["path"] == theirs["path"]
        assert [float(ours[f"probability_{c}"]) for c in COLOURS] == pytest.approx(
            [float(theirs[f"probability_{c}"]) for c in COLOURS], abs=1e-5
        )
    assert run.scores["per_class"] == expected.scores["per_class"]


def test_balanced_drawing_evens_out_the_rarest_labels():
    labels = torch.tensor([[1, 0]] * 90 + [[1, 1]] * 5 + [[0, 0]] * 5)
    loader = build_data_loader(
        TensorDataset(torch.zeros(100), labels), 900, 0, balanced=True, seed=0
    )
    assert next(iter(loader))[1].float().mean(0).tolist() == pytest.approx([2 / 3, 1 / 3], abs=0.1)


def test_comparing_runs(finished, run, colours, tmp_path):
    run.config, run.runs.data = "demo", colours
    run.train(*NET, "train.max_iter=1")
    assert "exact match 95.00%" in succeeds(
        "compare", run.folder, finished.folder, "--json", tmp_path / "a.json"
    )
    result = json.loads((tmp_path / "a.json").read_text())
    assert result["accuracy_a"] == run.scores["exact_match"]
    for name, row in result["classes"].items():
        a, b = (
            sum((name in r["label"]) == (name in r["prediction"]) for r in each.predictions)
            for each in (run, finished)
        )
        assert row["gained"] - row["lost"] == b - a
    assert result["classes"]


def test_a_model_for_one_label_is_not_trained_on_several(run, colours):
    run.runs.data = colours
    assert "several labels an image" in run.refused("model.task=single_label")
