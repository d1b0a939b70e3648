"""`classifiers.fit`, as a notebook uses it."""

import html
import json
import logging
import os
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from detectron2.engine import HookBase
from omegaconf import OmegaConf

import classifiers
from classifiers import UserError
from classifiers.config import dump_config, load_config
from tests.helpers import TINY, assert_same, encode, photo, write, write_hf_model
from tests.parts import Faults, tiny_net

SHORT = {"train.max_iter": 6, "train.device": "cpu", "train.seed": 0}


def fit(root, output_dir=None, more=None, recipe=TINY, **options):
    return classifiers.fit(root, recipe, output_dir, SHORT | (more or {}), **options)


def weights(file):
    return torch.load(file, weights_only=True)["model"]


def results(folder):
    """All that a run must not lose."""
    kinds = (".pth", ".json", ".csv", ".html", ".yaml")
    return {file: file.read_bytes() for file in folder.rglob("*") if file.suffix in kinds}


def process_state():
    loggers = map(logging.getLogger, (None, "classifiers", "detectron2", "fvcore"))
    return {
        "loggers": [(log.level, log.propagate, list(log.handlers)) for log in loggers],
        "disabled": logging.root.manager.disable,
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "folder": os.getcwd(),
        "variables": dict(os.environ),
        "hooks": (threading.excepthook, warnings.showwarning),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
    }


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def done(digits, tmp_path_factory):
    """Not to be changed."""
    return fit(digits, tmp_path_factory.mktemp("done"))


def test_it_trains_what_the_command_trains(done, run):
    run.train("train.max_iter=6", "train.seed=0")
    assert_same(weights(done.checkpoint), run.checkpoint()["model"])
    assert done.metrics == json.loads((done.output_dir / "eval.json").read_text())
    assert done.metrics["accuracy"] == run.scores["accuracy"]
    row = run.predictions[0]
    [guess] = done.predictor.predict([run.runs.data / row["path"]])
    assert guess.prediction == row["prediction"]


def test_a_notebook_shows_the_report(done):
    frame = done._repr_html_()
    page = frame.partition('srcdoc="')[2].partition('"')[0]
    assert html.unescape(page) == done.report.read_text() and frame.count("<") == 2


def test_the_default_recipe_needs_only_a_folder(digits, tmp_path):
    pytest.importorskip("transformers")
    keys = {"model.model.name": write_hf_model(tmp_path / "net"), "dataloader.image_size": 32}
    run = classifiers.fit(digits, overrides=keys)
    assert run.output_dir == tmp_path / "output/fewshot" and run.metrics["accuracy"] > 0.2
    assert classifiers.fit(digits, overrides=keys).output_dir == run.output_dir


def test_a_config_and_its_live_network_are_left_unchanged(digits):
    cfg = load_config(TINY)
    OmegaConf.update(cfg, "model.model", net := tiny_net(), merge=False)
    before = dump_config(cfg), {key: value.clone() for key, value in net.state_dict().items()}
    run = fit(digits, recipe=cfg)
    assert dump_config(cfg) == before[0]
    assert_same(dict(net.state_dict()), before[1])
    assert run.predictor.embed(digits / "val").shape == (40, 128)
    assert fit(digits, recipe=cfg).output_dir != run.output_dir  # the network may have changed


@pytest.mark.parametrize("times", [1, 2])
def test_an_interrupted_call_continues_exactly(done, digits, monkeypatch, times):
    def interrupt(hook: HookBase):
        for _ in range(times * (hook.trainer.iter == 3)):
            signal.raise_signal(signal.SIGINT)

    steps, before = [], process_state()
    monkeypatch.setattr(Faults, "before_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(digits, "a")
    assert process_state() == before
    monkeypatch.setattr(Faults, "before_step", lambda hook: steps.append(hook.trainer.iter))
    assert_same(weights(fit(digits, "a").checkpoint), weights(done.checkpoint))
    assert steps == ([4, 5] if times == 1 else list(range(6)))  # a second Ctrl-C saves nothing


def test_another_signal_reaches_the_callers_handler(digits, monkeypatch):
    monkeypatch.setenv("STOP_AT", "2")
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(digits)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM]


def test_the_same_call_returns_the_finished_run(done, digits):
    before = results(done.output_dir)
    assert fit(digits, done.output_dir).metrics == done.metrics
    assert results(done.output_dir) == before


@pytest.mark.parametrize("change", ["label", "pixels", "class"])
def test_changed_data_destroys_nothing(own_digits, change):
    first = fit(own_digits)
    before, file = results(first.output_dir), next((own_digits / "train/0").iterdir())
    if change == "label":
        file.rename(own_digits / "train/1" / file.name)
    else:
        write(file if change == "pixels" else own_digits / "train/new/0.jpg", encode(photo()))
    with pytest.raises(UserError, match=r"other images, labels or weights.*overwrite=True"):
        fit(own_digits, first.output_dir)
    assert fit(own_digits).output_dir.name == f"{first.output_dir.name}-2"
    assert results(first.output_dir) == before


def test_a_changed_config_takes_resume_or_overwrite(digits):
    first, longer = fit(digits, "a"), {"train.max_iter": 8}
    with pytest.raises(UserError, match=r"other train\.max_iter"):
        fit(digits, "a", longer)
    assert torch.load(fit(digits, "a", longer, resume=True).checkpoint)["iteration"] == 7
    with pytest.raises(UserError, match="has been replaced"):
        first.export("model.pt2")
    assert torch.load(fit(digits, "a", overwrite=True).checkpoint)["iteration"] == 5


def test_the_process_is_left_as_it_was(digits):
    with torch.no_grad():
        before = process_state()
        fit(digits).predictor.embed(digits / "val/0")
        assert process_state() == before


def test_it_works_in_a_thread(done, digits):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fit, digits).result()
    assert_same(weights(run.checkpoint), weights(done.checkpoint))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"root": "nowhere"}, "nowhere"),
        ({"root": ["a.jpg"]}, "root must be a path"),
        ({"recipe": "fewshoot"}, "fewshot"),
        ({"recipe": {}}, "not a dict"),
        ({"overrides": {"train.epoch": 1}}, "train.epochs"),
        ({"overrides": {"train.max_iter": "many"}}, "train.max_iter"),
        ({"overrides": "train.epochs=1"}, "a dict by dotted key"),
        ({"resume": True, "overwrite": True}, "starts a new run"),
    ],
)
def test_a_mistake_raises(digits, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        classifiers.fit(**{"root": digits, "recipe": TINY} | arguments)
    assert not results(tmp_path)
