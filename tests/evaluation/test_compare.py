import json

import pytest
from scipy.stats import binom

from tests.helpers import refused, succeeds, write


def fake_run(folder, root, right, lr=0.1):
    labels = ["cat" if n < 50 else "dog" for n in range(len(right))]
    rows = (
        f"{root}/{n}.jpg,{y},{y if hit else 'bird'},0.9\n"
        for n, (y, hit) in enumerate(zip(labels, right))
    )
    write(folder / "predictions.csv", "path,label,prediction,confidence\n" + "".join(rows))
    write(folder / "eval.json", json.dumps({"root": root}))
    write(folder / "config.yaml", f"optimizer:\n  lr: {lr}\n")
    return folder


def test_a_real_difference(tmp_path):
    a = fake_run(tmp_path / "a", "/here", [n >= 12 for n in range(100)])
    b = fake_run(tmp_path / "b", "/there", [n < 98 for n in range(101)], lr=0.2)
    output = succeeds("compare", a, b, "--json", tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["num_images"], result["num_left_out"], result["difference"]) == (100, 1, 0.1)
    assert result["p_value"] == pytest.approx(2 * binom.cdf(2, 14, 0.5))
    assert 0 < result["difference_ci95"][0] < 0.1 < result["difference_ci95"][1]
    assert list(result["classes"]) == ["cat", "dog"]
    assert "B is better by more than noise" in output and "optimizer.lr: 0.1 -> 0.2" in output


def test_a_run_against_itself_and_against_nothing(trained, tmp_path):
    assert "could be noise" in succeeds("compare", trained.folder, trained.folder)
    assert "no evaluation" in refused("compare", trained.folder, tmp_path)
    assert "no image in common" in refused(
        "compare", trained.folder, fake_run(tmp_path, "/x", [True])
    )
