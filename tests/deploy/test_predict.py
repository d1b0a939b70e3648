import json

import numpy as np
import pytest
import torch
from PIL import Image

from classifiers import Predictor, read_image
from classifiers.device.runtime import available_kinds
from classifiers.utils.errors import UserError
from tests.data.test_formats import oriented
from tests.helpers import ROOT, TINY, command, read_rows, refused, succeeds, write


@pytest.fixture(scope="module")
def final(trained):
    return trained.folder / "model_final.pth"


def assert_agree(rows, expected):
    assert [(r["path"], r["prediction"]) for r in rows] == [
        (r["path"], r["prediction"]) for r in expected
    ]
    assert [float(r["confidence"]) for r in rows] == pytest.approx(
        [float(r["confidence"]) for r in expected],
        abs=1e-4 if available_kinds() == ["cpu"] else 5e-3,
    )


def test_it_agrees_with_evaluation_in_every_form(trained, final, digits, tmp_path):
    assert "live weights" in succeeds(
        "predict", final, digits / "val", "--output", tmp_path / "a.csv"
    )
    assert list(read_rows(tmp_path / "a.csv")[0]) == ["path", "prediction", "confidence"]
    assert_agree(read_rows(tmp_path / "a.csv"), trained.predictions)
    succeeds("pack", digits / "val", tmp_path / "pack")
    succeeds(
        "predict", final, tmp_path / "pack", "--output", tmp_path / "a.json", "-k", 20, "-b", 3
    )
    assert_agree(rows := json.loads((tmp_path / "a.json").read_text()), trained.predictions)
    assert len(rows[0]["classes"]) == 10 and sum(rows[0]["probabilities"]) == pytest.approx(1)
    first = trained.predictions[0]
    assert f"{first['prediction']} {float(first['confidence']):.1%}" in succeeds(
        "predict", final, first["path"]
    )


def test_every_kind_of_input_gives_the_same_answer(final, tmp_path):
    file, predictor = write(tmp_path / "turned.png", oriented(6, "PNG")), Predictor(final)
    array = read_image(file)
    inputs = [
        str(file),
        tmp_path,
        Image.open(file),
        array,
        torch.from_numpy(array),
        file.read_bytes(),
        np.stack([array] * 2),
    ]
    results = predictor(inputs, top_k=2) + predictor.predict(array, top_k=2)
    assert len(results) == 9 and predictor([]) == []
    for result in results:
        assert result.classes == results[0].classes
        assert result.probabilities == pytest.approx(results[0].probabilities, abs=0.01)


def test_a_bad_input_does_not_stop_the_rest(final, digits, tmp_path):
    good, bad = digits / "val/0/0049.jpg", write(tmp_path / "bad.jpg", b"")
    results = Predictor(final, batch_size=2)(
        [bad, tmp_path / "gone.jpg", good, np.zeros((3, 9, 9)), 7]
    )
    assert [result.prediction is not None for result in results] == [
        False,
        False,
        True,
        False,
        False,
    ]
    assert "empty" in results[0].error and "uint8" in results[3].error
    result = command("predict", final, bad, good)
    assert (
        result.code == 0
        and f"{bad}: the file is empty" in result.output
        and "0049.jpg" in result.output
    )
    assert "None of the inputs" in refused("predict", final, bad, "--output", tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


@pytest.mark.parametrize("config", ["tiny", "ordinary"])
def test_a_custom_network_takes_its_config(run, digits, tmp_path, config):
    run.config = ROOT / f"tests/configs/{config}.py"
    arguments = [
        "predict",
        run.train("model.model.batch_norm=false").folder / "model_final.pth",
        digits / "val",
    ]
    assert "--config-file" in refused(*arguments)
    assert "overrides" in refused(*arguments, "--config-file", run.config)
    succeeds(
        *arguments,
        "--config-file",
        run.config,
        "--set",
        "model.model.batch_norm=false",
        "--output",
        tmp_path / "a.csv",
    )
    assert_agree(read_rows(tmp_path / "a.csv"), run.predictions)


def test_ema_weights_are_used_on_request(run, final, digits):
    run.config = "demo"
    checkpoint = (
        run.train(
            "train.ema.enabled=true", "train.max_iter=10", "model.model.options.width=4"
        ).folder
        / "model_final.pth"
    )
    for ema, key in ((False, "loss"), (True, "ema_loss")):
        predictor = Predictor(checkpoint, ema=ema)
        chances = [
            r.probabilities[r.classes.index(r.path.split("/")[-2])]
            for r in predictor(digits / "val", 10)
        ]
        assert -np.log(chances).mean() == pytest.approx(run.scores[key], rel=1e-4)
        assert predictor.weights == ("ema" if ema else "live")
    assert "no EMA weights" in refused("predict", final, digits, "--ema")


@pytest.mark.parametrize(
    "name", ["os.system", "timm/hf-hub:someone/something", "timm/local-dir:/tmp"]
)
def test_a_checkpoint_cannot_name_code(trained, tmp_path, name):
    content = trained.checkpoint()
    content["config"] = f"!!python/object/apply:os.mkdir [{tmp_path}/ran]"
    content["network"]["_target_"] = "os.abort"
    torch.save(content, tmp_path / "a.pth")
    Predictor(tmp_path / "a.pth")
    content["network"]["name"] = name
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(UserError, match="network"):
        Predictor(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_a_subclass_of_the_model_is_not_replaced_by_ours(run, digits, tmp_path):
    text = (
        TINY.read_text()
        + "from classifiers import ClassificationNet\nclass Own(ClassificationNet):\n"
    )
    text += "    def forward(self, pair): return 2 * super().forward(pair)\n"
    run.config = write(
        tmp_path / "own.py",
        text + "model._target_ = Own\nmodel.model = get_config('demo').model.model\n",
    )
    arguments = [
        "predict",
        run.train("train.max_iter=2").folder / "model_final.pth",
        digits / "val",
    ]
    assert "--config-file" in refused(*arguments)
    arguments += ["--config-file", run.config]
    assert "cannot be overridden" in refused(*arguments, "--set", "dataloader.image_size=8")
    succeeds(*arguments, "--output", tmp_path / "a.csv")
    assert_agree(read_rows(tmp_path / "a.csv"), run.predictions)
