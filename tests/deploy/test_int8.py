"""`export --int8`, scored again by scikit-learn from the file alone."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sklearn import metrics

import classifiers
from classifiers.data import EvalTransform, ImageDataset
from classifiers.deploy import export, int8, int8_choice, int8_graph
from classifiers.deploy.decoding import decoder_for
from classifiers.deploy.labelled import open_splits
from classifiers.deploy.restore import restore
from classifiers_runtime import Model
from tests.helpers import refused, succeeds, write


def run_onnx(file, root, **keys):
    dataset = ImageDataset(root, "val", EvalTransform(32, crop_ratio=1), **keys)
    ((images, labels),) = classifiers.build_data_loader(dataset, training=False)
    return labels.numpy(), *onnxruntime.InferenceSession(file).run(None, {"images": images.numpy()})


@pytest.fixture(scope="module")
def converted(trained, tmp_path_factory):
    restored = restore(trained.folder / "model_final.pth")
    return export.convert(restored, tmp_path_factory.mktemp("int8") / "a.onnx")


@pytest.fixture
def quick(converted, trained, tmp_path, monkeypatch):
    """The command's first arguments. The float32 model is traced only once."""
    monkeypatch.setattr(int8, "convert", lambda *_: converted)
    return "export", trained.folder / "model_final.pth", "--output", tmp_path / "a.onnx"


def test_the_file_is_int8_and_scores_what_is_printed(
    quick, converted, trained, digits, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [])
    output, file = succeeds(*quick, "--int8", digits, "--max-loss", 5), quick[-1]
    labels, logits = run_onnx(file, digits)
    scores = trained.scores["accuracy"], metrics.accuracy_score(labels, logits.argmax(1))
    changed = sum(int(r["prediction"]) != n for r, n in zip(trained.predictions, logits.argmax(1)))
    assert output.splitlines()[-1].split()[:3] == ["accuracy", *(f"{s:.2%}" for s in scores)]
    assert f" {changed} of 40 " in output and changed <= 2
    model = onnx.load(file)
    kernels = [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 100]
    assert {tensor.data_type for tensor in kernels} == {onnx.TensorProto.INT8}
    largest = max(abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() for tensor in kernels)
    assert 2 * 255 * largest < 2**15  # so that no CPU's sum of two products saturates
    assert {p.key: json.loads(p.value) for p in model.metadata_props}["quantization"] == "int8"
    assert not logging.root.handlers
    marks = [Model(each, reject_unknown=True)(digits / "val") for each in (converted[0], file)]
    assert sum(one.unknown != other.unknown for one, other in zip(*marks)) <= 1


def test_a_sensitive_layer_stays_in_float(converted, trained, digits):
    model = onnx.load_from_string(converted[0])
    layers = int8_graph.layers_of(model.graph)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    first, norm = (
        next(node for node in model.graph.node if node.op_type == kind)
        for kind in ("Conv", "BatchNormalization")
    )
    # The first layer's channels get very different scales, which its BatchNorm undoes.
    scales = np.geomspace(1, 1e4, weights[first.input[1]].dims[0], dtype=np.float32)
    for name, factors in (
        (first.input[1], scales[:, None, None, None]),
        (norm.input[3], scales),
        (norm.input[1], 1 / scales),
    ):
        values = onnx.numpy_helper.to_array(weights[name]) * factors
        weights[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
    dataset = ImageDataset(digits, "train", EvalTransform(32, crop_ratio=1))
    images = next(int8._batches(dataset, 8, ""))[0].numpy()
    decoder = decoder_for(restore(trained.folder / "model_final.pth").card)
    choice = int8_choice.choose_layers(model, images, decoder, max_loss=4)
    assert set(choice.layers) == set(layers[1:])


def test_a_loss_is_refused_unless_accepted(quick, digits, monkeypatch):
    monkeypatch.setattr(int8_choice, "_LEAST_NOISE", np.inf)
    batches = int8._batches

    def dark(dataset, limit, title):  # ranges from black images fit no digit
        for images, labels in batches(dataset, 8 if title == "calibrating" else limit, title):
            yield images * (title != "calibrating"), labels

    monkeypatch.setattr(int8, "_batches", dark)
    message = refused(*quick, "--int8", digits)
    assert "more than the 2 allowed" in message and not list(quick[-1].parent.iterdir())
    succeeds(*quick, "--int8", digits, "--max-loss", message.split()[-1].rstrip("."))
    assert quick[-1].exists()


def test_a_large_dataset_is_sampled_and_unreadable_images_are_left_out(
    quick, own_digits, monkeypatch
):
    next(own_digits.glob("val/3/*")).write_bytes(b"cut")
    assert " of 39 " in succeeds(*quick, "--int8", own_digits, "--max-loss", 100)
    monkeypatch.setattr(int8, "SCORED_IMAGES", 9)
    exported = classifiers.export(
        quick[1], quick[-1], int8=own_digits, max_loss=100, overwrite=True
    )
    assert 5 <= exported.int8.num_images <= 9
    for file in own_digits.glob("train/*/*"):
        file.write_text(f"{file} is cut")
    assert "more than the limit of 10%" in refused(*quick, "--int8", own_digits, "--overwrite")


def test_several_labels_with_thresholds_and_a_datasets_keys(trained, digits, tmp_path):
    thresholds = [0.9, None] * 5
    changes = {"task": "multi_label", "calibration": {"temperature": 2.0, "thresholds": thresholds}}
    torch.save(trained.checkpoint() | changes, checkpoint := tmp_path / "several.pth")
    rows = [f"{file},{file.parent.name}+1" for file in sorted(digits.glob("train/*/*"))]
    table = write(tmp_path / "data/labels.csv", "\n".join(["path,label", *rows]))
    keys = {"label_separator": "+", "holdout": 0.3}
    options = {"int8": table, "max_loss": 9, "score_training_images": True}
    exported = classifiers.export(checkpoint, tmp_path / "a.onnx", **options, **keys)
    labels, logits, predicted = run_onnx(exported.path, table, **keys)
    assert np.array_equal(predicted, 1 / (1 + np.exp(-logits)) > [0.9, 0.5] * 5)
    val = ImageDataset(table, "val", **keys)
    results = Model(exported)(map(val.path, range(len(val))))
    assert [r.labels for r in results] == [list(map(str, np.flatnonzero(n))) for n in predicted]
    assert exported.int8.num_images == len(labels) and exported.int8.metric == "micro F1"
    f1 = metrics.f1_score(labels, predicted, average="micro")
    assert exported.int8.int8.score == pytest.approx(f1)
    single = "export", trained.folder / "model_final.pth", "--output", tmp_path / "b.onnx"
    assert "several labels" in refused(
        *single, "--int8", table, "label_separator=+", "score_training_images=true"
    )


def test_the_runs_own_hold_out_is_kept(run, digits):
    run.config, run.runs.data = "demo", digits / "train"
    run.train(
        "train.max_iter=1", "model.model.options.width=8", "dataloader.train.dataset.holdout=0.4"
    )
    splits = open_splits(restore(run.folder / "model_final.pth"), str(digits / "train"), {})
    train, val = ({split.path(n) for n in range(len(split))} for split in splits)
    assert val == {row["path"] for row in run.predictions}
    assert len(train) == len(train - val) == 160 - len(val)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("a.pt2 --int8 data", "must end in .onnx"),
        ("a.onnx --int8 data --max-loss nan", "percentage points"),
        ("a.onnx --max-loss 1", "only with --int8"),
        ("a.onnx label_column=1", "only with --int8"),
        ("a.bin", ".safetensors"),
    ],
)
def test_options_that_do_not_fit(arguments, message):
    assert message in refused("export", "absent.pth", "--output", *arguments.split())
