import atexit
import contextlib
import csv
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from classifiers.cli import main
from classifiers.utils.ports import ReservedPort

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests/configs/tiny.py"


def photo(width=96, height=72, seed=0):
    """Detail at every scale, in colour, as in a photograph."""
    rng = np.random.default_rng(seed)
    total = np.full((height, width, 3), 128.0)
    for cell, strength in ((64, 45), (16, 25), (4, 8)):
        noise = rng.normal(0, strength, (3, height // cell + 2, width // cell + 2))
        planes = [Image.fromarray(plane.astype(np.float32)) for plane in noise]
        total += np.dstack([plane.resize((width, height), Image.BICUBIC) for plane in planes])
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_photos(root, classes=("cat", "dog"), count=4, **size):
    """A folder that is named for a scored split gets other photos than `train` beside it."""
    first = 50 if root.name in ("val", "validation", "test") else 0
    for number, name in enumerate(classes):
        for index in range(count):
            image = photo(seed=first + 100 * number + index, **size)
            write(root / name / f"{index}.jpg", encode(image))
    return root


HF_SETTINGS = {
    "dinov2": dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=8),
    "vit": dict(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        patch_size=8,
    ),
    "resnet": dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]),
    "convnext": dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2]),
}


def published_preprocessing(name, pretrained):
    """The values that a network's provider gives for these weights, as a dict."""
    from classifiers.checkpoint.card import to_mapping
    from classifiers.modeling.providers import provider_named

    return to_mapping(provider_named(name).preprocessing(name, pretrained))


def write_hf_model(folder, family="dinov2", *, has_processor=True, **settings):
    """A tiny random model for 7 classes, as transformers saves it. Returns its name."""
    import transformers

    settings = {"image_size": 32, "num_labels": 7} | HF_SETTINGS.get(family, {}) | settings
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    with torch.no_grad():
        model(torch.randn(4, 3, 32, 32))  # gives BatchNorm statistics
    model.save_pretrained(folder)
    if has_processor:
        side = settings["image_size"]
        transformers.BitImageProcessor(
            size={"shortest_edge": int(side / 0.875)},
            crop_size=side,
            image_mean=[0.485, 0.456, 0.406],
            image_std=[0.229, 0.224, 0.225],
        ).save_pretrained(folder)
    return f"hf/{folder}"


def error_between(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float))


def read_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@dataclass
class Result:
    code: int
    output: str


def command(*arguments):
    """Runs `classifiers ARGUMENTS` in this process."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main([str(argument) for argument in arguments])
    return Result(code, output.getvalue())


def succeeds(*arguments):
    result = command(*arguments)
    assert result.code == 0, result.output
    return result.output


def refused(*arguments):
    """The message of a command that must fail as a user's mistake does."""
    result = command(*arguments)
    assert result.code == 1 and "Traceback" not in result.output, result.output
    return result.output[result.output.index("error: ") :]


def free_port():
    """A loopback port that stays reserved until the tests end."""
    atexit.register((port := ReservedPort()).close)
    return port.number


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def assert_same(one, other, where="checkpoint"):
    if isinstance(one, dict):
        assert one.keys() == other.keys(), where
        for key in one:
            assert_same(one[key], other[key], f"{where}.{key}")
    elif torch.is_tensor(one):
        assert torch.equal(one, other), where
    else:
        assert one == other, where


class Process:
    """A command in a session of its own, by which its descendants are found even as orphans."""

    def __init__(self, arguments, log, **options):
        self.log, self.mark = log, f"{os.getpid()}:{log}"
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        environment = os.environ | {"PYTHONPATH": path, "TEST_PROCESS": self.mark}
        with open(log, "wb") as file:
            self.popen = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=file,
                stderr=file,
                env=environment | {"GLOO_SOCKET_IFNAME": "lo"},
                start_new_session=True,
                **options,
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, seconds=180):
        return Result(self.popen.wait(seconds), self.output)

    def family(self):
        alive = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROCESS") == self.mark:
                    alive.append(process)
        return alive

    def rank(self, number):
        children = psutil.Process(self.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))

    def close(self):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.wait()


class Runs:
    def __init__(self, data, folder):
        self.data, self.folder, self.processes = data, folder, []

    def new(self, name, config=TINY):
        return Run(self, self.folder / name, config)

    def close(self):
        for process in self.processes:
            process.close()


class Run:
    """One output folder, and the ways to train into it."""

    def __init__(self, runs, folder, config):
        self.runs, self.folder, self.config = runs, folder, config
        self.output = ""

    def sibling(self, name):
        return self.runs.new(name, self.config)

    def arguments(self, *more):
        places = (
            f"dataloader.train.dataset.root={self.runs.data}",
            f"train.output_dir={self.folder}",
        )
        return ["--config-file", self.config, *places, "train.device=cpu", *more]

    def attempt(self, *more):
        return command("train", *self.arguments(*more))

    def train(self, *more):
        self.output = succeeds("train", *self.arguments(*more))
        return self

    def refused(self, *more):
        return refused("train", *self.arguments(*more))

    def start(self, *more, launcher=(), **options):
        log = self.runs.folder / f"process{len(self.runs.processes)}.log"
        arguments = [*launcher, ROOT / "tools/train_net.py", *self.arguments(*more)]
        self.runs.processes.append(Process(arguments, log, **options))
        return self.runs.processes[-1]

    def spawn(self, *more):
        """Like `train`, in processes of its own."""
        result = self.start(*more).wait()
        assert result.code == 0, result.output
        self.output = result.output
        return self

    def checkpoint(self, name="model_final.pth"):
        return torch.load(self.folder / name, weights_only=True)

    @property
    def metrics(self):
        file = self.folder / "metrics.json"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def scores(self):
        return json.loads((self.folder / "eval.json").read_text())

    @property
    def predictions(self):
        return read_rows(self.folder / "predictions.csv")

    def assert_equals(self, other):
        """Bit for bit: the weights, all other state, the best model and what was logged."""
        for name in ("model_final.pth", "model_best.pth"):
            ours, theirs = self.checkpoint(name), other.checkpoint(name)
            for key in ("model", "ema", "trainer", "iteration"):
                assert_same(ours[key], theirs[key], f"{name}: {key}")
        keys = ("iteration", "total_loss", "lr", "accuracy", "val_loss", "ema_accuracy")
        ours, theirs = ([[line.get(k) for k in keys] for line in r.metrics] for r in (self, other))
        assert ours == theirs
