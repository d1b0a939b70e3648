"""benchmarks/time_to_accuracy.py in miniature. It builds a release. No test asserts a speed."""

import json
import shutil

import pytest

from tests.helpers import ROOT, Process, write_hf_model, write_photos

pytestmark = pytest.mark.slow


def test_it_fills_the_table_and_continues_from_its_results(tmp_path):
    data, results = tmp_path / "data", tmp_path / "results.jsonl"
    for split in ("train", "val"):
        write_photos(data / "signs" / split, count=8)
    shutil.copytree(data / "signs/train", data / "imagenet-photos")
    shutil.copytree(data / "signs", tmp_path / "cifar10-12k")
    shutil.make_archive(data / "cifar10-12k", "gztar", tmp_path, "cifar10-12k")
    network = write_hf_model(tmp_path / "network").removeprefix("hf/")

    def table(*arguments):
        script = [ROOT / "benchmarks/time_to_accuracy.py", data, *arguments, "--results", results]
        options = ["--seeds", 0, "--datasets", "signs", "--network", network, "--classes", 6]
        process = Process([*script, *options], tmp_path / "log")
        try:
            assert process.wait(900).code == 0, process.output
        finally:
            process.close()
        lines = process.output.splitlines()
        return [line.split(" | ") for line in lines if line.startswith("| ")][1:], process.output

    small = ["train.epochs=1", "dataloader.train.total_batch_size=4", "dataloader.image_size=32"]
    rows, _ = table(*small, "--rows", "finetune", "fewshot", "cifar10", "head")
    theirs, ours = (json.loads(line)["figures"] for line in results.read_text().splitlines()[:2])
    assert len(rows) == 5 and rows[0][0] == "| `finetune` on `signs`"
    assert rows[0][3] == f"{ours['seconds']:.1f} s; {ours['accuracy']:.1%}"
    assert rows[0][4] == f"{theirs['seconds'] / ours['seconds']:.2f}x |"

    again, output = table(*small, "--rows", "finetune", "fewshot", "cifar10", "head")
    assert again == rows and "Measuring" not in output

    steps, _ = table(*small, "model.model.name=toynet", "--rows", "resnet50")
    assert {"ours on a batch in memory", "`plain`"} <= {row[1] for row in steps}
