"""Every class's probability, flip averaging and heatmaps, as `predict` gives them."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from classifiers import Predictor, UserError
from tests.helpers import Process, encode, photo, read_rows, refused, succeeds, write, write_photos


def test_a_column_for_each_class(trained, digits, tmp_path):
    arguments = ["predict", trained.folder / "model_final.pth", digits / "val/3", "--output"]
    for _ in range(2):
        succeeds(*arguments, tmp_path / "a.csv", "--probabilities", "-k", 2)
    succeeds(*arguments, tmp_path / "a.json", "-k", 10)
    results = json.loads((tmp_path / "a.json").read_text())
    for row, result in zip(read_rows(tmp_path / "a.csv"), results, strict=True):
        assert list(row)[3:] == [
            "prediction_2",
            "confidence_2",
            *(f"probability_{n}" for n in range(10)),
        ]
        found = [float(row[f"probability_{name}"]) for name in result["classes"]]
        assert found == pytest.approx(result["probabilities"], abs=1e-6) and "unknown" not in result


def test_flip_averaging_gives_a_mirror_image_the_same_answer(trained, digits):
    image = Image.open(next((digits / "val/3").iterdir())).convert("RGB")
    pair = [np.asarray(image), np.asarray(ImageOps.mirror(image))]
    for flip_averaging in (True, False):
        one, other = Predictor(trained.folder / "model_final.pth", flip_averaging=flip_averaging)(
            pair
        )
        is_same = one.probabilities == pytest.approx(other.probabilities, abs=1e-3)
        assert is_same == flip_averaging


def test_a_heatmap_for_each_readable_image(trained, tmp_path):
    for name in ("a/x.jpg", "a/x.png", "b/x.jpg"):
        write(tmp_path / "in" / name, encode(photo()))
    write(tmp_path / "in/b/bad.jpg", b"no image")
    arguments = ["predict", trained.folder / "model_final.pth", tmp_path / "in", "--explain"]
    for _ in range(2):
        succeeds(*arguments, out := tmp_path / "out")
    names = sorted(str(file.relative_to(out)) for file in out.rglob("*.jpg"))
    assert names == ["a/x_heatmap.jpg", "a/x_heatmap2.jpg", "b/x_heatmap.jpg"]
    assert Image.open(out / names[0]).size == photo().size
    shutil.copy(tmp_path / "in/a/x.jpg", out / names[0])
    assert "--overwrite" in refused(*arguments, out)
    assert "another folder" in refused(*arguments, tmp_path / "in/maps")


def test_explain_takes_one_image_and_a_class_by_name(trained, digits):
    predictor = Predictor(trained.folder / "model_final.pth")
    heat, (result,) = predictor.explain(photo()), predictor(photo())
    assert heat.shape == (72, 96) and heat.dtype == np.float32 and 0 <= heat.min() < heat.max() == 1
    assert np.array_equal(heat, predictor.explain(photo(), result.prediction))
    assert not np.array_equal(heat, predictor.explain(photo(), result.classes[-1]))
    for arguments, words in [
        ((digits,), "one image"),
        ((b"x",), "read"),
        ((photo(), "x"), "class"),
    ]:
        with pytest.raises(UserError, match=words):
            predictor.explain(*arguments)


def test_an_output_that_is_no_class_is_not_explained(trained, tmp_path):
    content = trained.checkpoint()
    content["class_names"] = content["class_names"][:5]
    torch.save(content, tmp_path / "a.pth")
    whole, part = Predictor(trained.folder / "model_final.pth"), Predictor(tmp_path / "a.pth")
    images = sorted((trained.runs.data / "val").glob("[5-9]/*"))
    image = next(r.path for r in whole(images) if r.prediction not in part.classes)
    assert np.array_equal(part.explain(image), whole.explain(image, part(image)[0].prediction))


def test_all_options_on_a_pack_and_an_archive_with_odd_class_names(trained, digits, tmp_path):
    content, names = trained.checkpoint(), ["=1+1", 'é,"猫"', "-a\nb", *"3456789"]
    torch.save(content | {"class_names": names}, tmp_path / "a.pth")
    photos = write_photos(tmp_path / "photos", count=1)
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    succeeds("pack", photos, tmp_path / "pack")
    options = ["--probabilities", "--flip-averaging", "--reject-unknown", "--output"]
    options += [tmp_path / "a.csv", "--explain", tmp_path / "out"]
    for _ in range(2):
        succeeds("predict", tmp_path / "a.pth", photos, archive, tmp_path / "pack", *options)
    rows = read_rows(tmp_path / "a.csv")
    assert list(rows[0])[4:] == [f"probability_{name}" for name in names]
    assert len(rows) == len(list((tmp_path / "out").rglob("*.jpg"))) == 6
    assert [list(row.values())[1:] for row in rows] == [list(r.values())[1:] for r in rows[:2]] * 3


def test_two_processes_write_what_one_does(trained, own_digits, tmp_path):
    write(own_digits / "val/3/cut.jpg", b"cut")
    predict = "predict", trained.folder / "model_final.pth", own_digits / "val", "-b", 6
    succeeds(*predict, "--output", tmp_path / "one.json")
    arguments = *predict, "--output", tmp_path / "two.json", "--num-gpus", 2, "--device", "cpu"
    with contextlib.closing(
        Process(["-m", "classifiers", *arguments], tmp_path / "log")
    ) as process:
        result = process.wait()
    assert result.code == 0 and result.output.count("Classified 40 images") == 1, result.output
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()
