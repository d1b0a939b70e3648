"""Nothing in a stored file is run, interpolated or trusted to have its type."""

import contextlib
import json
import shutil
import sqlite3
import struct
import zlib

import pytest
import safetensors.torch
import torch
import yaml

from classifiers import Predictor
from classifiers.checkpoint import Calibration, Checkpoint, open_checkpoint
from classifiers.config import dump_config, load_config
from classifiers.data import ImageDataset
from classifiers.deploy.restore import restore
from classifiers.engine.folder import RunFolder
from classifiers.engine.reuse import Match, compare_with_folder
from classifiers.engine.setup.resolve import resolve, resolve_evaluation
from classifiers.engine.trainer_state import check_trainer_state
from classifiers.inference.feature_cache import with_cache
from classifiers.utils.errors import UserError
from tests.helpers import Runs, refused, succeeds, write, write_photos
from tests.planting import (
    INTERPOLATION,
    SECRET,
    VARIABLE,
    WRONG_TYPES,
    assert_harmless,
    attacks,
    fields,
    planted,
)

CLASSES, COLUMN = [INTERPOLATION, "???"], "\\" + INTERPOLATION
GROUPS = r"(\d+\.jpg)(?:\${oc\.env:PLANTED_SECRET})?"


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET)


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture(scope="module")
def source(trained, tmp_path_factory):
    """A run that fills every part of a checkpoint, with `${` in all the text that users choose."""
    folder = tmp_path_factory.mktemp("planting")
    root = write_photos(folder / "${photos", "ab", 15, width=20, height=20)
    rows = [f"{name}/{n}.jpg,{label}\n" for name, label in zip("ab", CLASSES) for n in range(15)]
    write(root / "labels.csv", f"file,{COLUMN}\n{''.join(rows)}")
    corrections = write(folder / "corrections.csv", "path,label\na/0.jpg,???\n")
    keys = {"root": root, "label_column": COLUMN, "group_pattern": GROUPS}
    keys |= {"corrections": corrections, "holdout": 0.4}
    settings = {f"dataloader.train.dataset.{key}": value for key, value in keys.items()}
    settings |= {"train.init_checkpoint": trained.folder / "model_final.pth", "train.max_iter": 2}
    settings |= {"train.ema.enabled": True, "train.store_known_images": True, "train.seed": 0}
    settings |= {"dataloader.train.total_batch_size": 4, "train.checkpointer.period": 1}
    config = write(folder / "given.yaml", dump_config(load_config("finetune", settings)))
    return Runs(root, folder).new("run", config).train()


@pytest.fixture(scope="module")
def content(source):
    calibration = vars(Calibration(1.5, [0.4, None], "f1"))
    return source.checkpoint("model_0000000.pth") | {
        "calibration": calibration,
        "is_ema": False,
        "known": source.checkpoint()["known"],
    }


def cases(content, values):
    for path in fields(content):
        for value in values:
            yield path, value, planted(content, path, value)


def valid_cases(content, values):
    """Those that pass validation. Any other error than a `UserError` fails the test."""
    for path, value, changed in cases(content, values):
        with contextlib.suppress(UserError):
            checkpoint = Checkpoint.from_dict("planted.pth", {"format_version": 2} | changed)
            if checkpoint.progress:
                check_trainer_state(checkpoint.progress.trainer)
            yield path, value, changed


def test_text_with_a_dollar_and_a_brace_stays_text(source, tmp_path):
    checkpoint = source.folder / "model_final.pth"
    saved = open_checkpoint(checkpoint)
    assert sorted(Predictor(checkpoint).classes) == sorted(CLASSES)
    assert saved.run.dataset.keys == {"label_column": COLUMN, "group_pattern": GROUPS}
    assert (
        saved.run.suggested and saved.ema and saved.ood_features and saved.run.dataset.corrections
    )

    # The saved config runs again, and the checkpoint alone says how its data is read.
    again = Runs(source.runs.data, tmp_path).new("again", source.folder / "config.yaml").train()
    scored = again.runs.new("scored", "demo")
    scored.train("--eval-only", f"train.init_checkpoint={checkpoint}")
    assert again.predictions == scored.predictions == source.predictions
    assert SECRET not in source.output + again.output + scored.output


def test_a_list_of_column_titles_stays_text(tmp_path):
    titles, root = [INTERPOLATION, "???", "${"], write_photos(tmp_path / "data", "a", 10)
    rows = "".join(f"a/{n}.jpg,{n % 2},{n // 2 % 2},1\n" for n in range(10))
    write(root / "labels.csv", f"file,{','.join(titles)}\n{rows}")
    keys = {"dataloader.train.dataset.root": root, "dataloader.train.dataset.label_column": titles}
    given = load_config("demo", keys)
    for cfg in (given, load_config(write(tmp_path / "config.yaml", dump_config(given)))):
        assert sorted(resolve(cfg).card.class_names) == sorted(titles)


def test_no_field_of_a_checkpoint_reaches_a_config_as_syntax(source, content, marker, tmp_path):
    """The quick form of the next test: each route as far as its config and its model."""
    file, given = tmp_path / "planted.pth", load_config(source.config)
    plain = load_config("demo", {"dataloader.train.dataset.root": source.runs.data})
    passed = [case for case in valid_cases(content, attacks(marker)[:4]) if case[0][0] != "trainer"]
    assert {("class_names", 0), ("dataset", "keys", "label_column")} <= {c[0] for c in passed}
    routes = {
        "network": [lambda _: restore(file), lambda saved: resolve(given, saved)],
        "dataset": [lambda saved: resolve_evaluation(plain, saved)],
        "suggested": [lambda saved: resolve(given, saved, resume=True)],
        "inherited": [lambda saved: resolve(given, saved, resume=True)],
        "config": [],  # which is only compared
    }
    for path, value, changed in passed:
        torch.save(changed, file)
        for route in routes.get(path[0], routes["network"]):
            try:
                shown = route(open_checkpoint(file))
            except UserError as error:
                shown = error
            assert SECRET not in repr(shown) and not marker.exists(), (path, value)


def test_a_wrong_type_in_a_checkpoint_is_refused_by_name(content):
    passed = {path for path, _, _ in valid_cases(content, [torch.dtype])}
    # The optimizer's state is checked against the network, and the version as the file is read.
    assert {path[:2] for path in passed} == {("trainer", "optimizer"), ("format_version",)}
    changed = planted(content, ("preprocessing", "std", 1), 0)
    with pytest.raises(
        UserError, match=r"a.pth is damaged: preprocessing.std\[1\] must be above 0"
    ):
        Checkpoint.from_dict("a.pth", changed)


def routes_of(source, file, folder):
    """The commands that read `file`."""
    runs, out = Runs(source.runs.data, folder), ["--overwrite", "--output"]
    start, image = f"train.init_checkpoint={file}", source.runs.data / "a/1.jpg"
    return {
        "predict": ["predict", file, image, "--reject-unknown"],
        "export": ["export", file, *out, folder / "exported.safetensors"],
        "calibrate": ["calibrate", file, source.runs.data, *out, folder / "calibrated.pth"],
        "start": ["train", *runs.new("new", source.config).arguments("--overwrite", start)],
        "score": ["train", *runs.new("scored", "demo").arguments("--eval-only", start)],
    }


def resuming(source, content, folder):
    shutil.rmtree(folder / "resumed", ignore_errors=True)
    run = Runs(source.runs.data, folder).new("resumed", source.config)
    run.folder.mkdir()
    torch.save(content, run.folder / "model_0000000.pth")
    return ["train", *run.arguments("--resume")]


@pytest.mark.slow
def test_no_field_of_a_checkpoint_harms_any_command(source, content, marker, tmp_path):
    file = tmp_path / "planted.pth"
    routes = routes_of(source, file, tmp_path)
    torch.save(content, file)
    for arguments in [*routes.values(), resuming(source, content, tmp_path)]:
        succeeds(*arguments)
    readers = {"dataset": ["calibrate", "score"], "known": ["predict"]}
    readers |= {key: list(routes) for key in card_keys(source)}
    readers |= {key: ["start", "score"] for key in ("seed", "channels_last", "model", "ema")}
    failures = []
    for path, value, changed in valid_cases(content, attacks(marker)[:4] + WRONG_TYPES):
        if "param_groups" in path and path[4:5] not in [(), ("params",), ("lr",)]:
            continue  # like `lr`, the optimizer's other settings come from the config
        torch.save(changed, file)
        commands = [routes[name] for name in readers.get(path[0], ())]
        for arguments in [*commands, resuming(source, changed, tmp_path)]:
            try:
                assert_harmless(marker, (path, value), *arguments)
            except AssertionError as error:
                failures.append(str(error))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_every_command_refuses_a_card_that_names_code(source, content, marker, tmp_path, suffix):
    file, path = tmp_path / f"planted{suffix}", ("network", "options")
    changed = planted(content, path, attacks(marker)[0])
    if suffix == ".pth":
        torch.save(changed, file)
    else:
        card = {key: changed[key] for key in card_keys(source)}
        metadata = {"classifiers.card": json.dumps(card)}
        safetensors.torch.save_file(changed["model"], file, metadata)
    routes = routes_of(source, file, tmp_path)
    given = ["--config-file", source.config, f"train.init_checkpoint={file}"]
    routes["resume"] = resuming(source, changed, tmp_path)
    routes["preview"] = ["preview", "--output", tmp_path / "preview.html", *given]
    routes["folds"] = ["cross-validate", *given, f"train.output_dir={tmp_path / 'folds'}"]
    for arguments in routes.values():
        assert "network.options names code to run" in refused(*arguments), arguments[0]
    assert not marker.exists()


@pytest.mark.parametrize(
    "network",
    [
        {"name": "smallresnet", "options": {"width": 50_000}},
        {"name": "resnet18", "num_classes": 5_000_000},
        {"name": "timm/vit_tiny_patch16_224", "image_size": 16_384},
        {"name": "timm/vit_tiny_patch16_224", "options": {"depth": 10**9}},
    ],
)
def test_a_card_cannot_ask_for_more_than_its_weights(source, content, tmp_path, network):
    torch.save(content | {"network": network}, file := tmp_path / "large.pth")
    assert "far larger" in refused(*routes_of(source, file, tmp_path)["predict"])


def card_keys(source):
    return open_checkpoint(source.folder / "model_final.pth").card.to_dict().keys()


def test_no_field_of_a_safetensors_export_is_trusted(source, marker, tmp_path):
    file = tmp_path / "model.safetensors"
    succeeds("export", source.folder / "model_final.pth", "--output", file)
    with safetensors.safe_open(file, "pt") as opened:
        parts = {key: json.loads(text) for key, text in opened.metadata().items() if "." in key}
    weights = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    for path, value, changed in cases(parts, [*attacks(marker)[:3:2], None, -1]):
        metadata = {key: json.dumps(part) for key, part in changed.items()}
        safetensors.torch.save_file(weights, file, metadata)
        assert_harmless(marker, (path, value), "predict", file, source.runs.data / "a/1.jpg")


@pytest.mark.parametrize("key", ["exp_avg", "step"])
def test_optimizer_state_of_another_shape_is_not_resumed(source, content, tmp_path, key):
    first = next(iter(content["trainer"]["optimizer"]["state"]))
    changed = planted(content, ("trainer", "optimizer", "state", first, key), torch.zeros(2, 7))
    assert f"optimizer.state.{first}.{key}" in refused(*resuming(source, changed, tmp_path))


def test_no_field_of_an_index_is_trusted(source, marker, tmp_path):
    """The index cache has the same format and reader as a pack's index."""
    succeeds("pack", source.runs.data, tmp_path / "pack")
    index = tmp_path / "pack/classifiers.index"
    first, line, rest = index.read_bytes()[:-4].split(b"\n", 2)
    arrays = rest[-(len(first) + len(line) + 2) % 8 :]
    opened = 0
    for path, value, header in cases(json.loads(line), attacks(marker) + WRONG_TYPES):
        text = b"%s\n%s\n" % (first, json.dumps(header).encode())
        data = text + bytes(-len(text) % 8) + arrays
        write(tmp_path / "index", data + struct.pack("<I", zlib.crc32(data))).replace(index)
        with contextlib.suppress(UserError):
            dataset = ImageDataset(index.parent, "all")
            assert dataset.read(0) and SECRET not in f"{dataset.path(0)} {dataset.classes}"
            opened += 1
        assert not marker.exists(), (path, value)
    assert opened


def test_no_field_of_a_run_folder_harms_compare(source, marker, tmp_path):
    other = shutil.copytree(source.folder, tmp_path / "other")
    (first := shutil.copytree(other, tmp_path / "first")).joinpath("config.yaml").write_text("a: 1")
    config = {"model": {"model": {"name": "a"}}, "train": {"hooks": [{"period": 1}]}}
    write(other / "config.yaml", yaml.dump(config))
    scores = {key: None if isinstance(v, dict | list) else v for key, v in source.scores.items()}
    scores |= {"weights": "a.pth"}
    for name, stored, dump in [
        ("eval.json", scores, json.dumps),
        ("config.yaml", config, yaml.dump),
    ]:
        for path, value, changed in cases(stored, [*attacks(marker)[:3], None, []]):
            write(other / name, dump(changed))
            assert_harmless(marker, (name, path, value), "compare", first, other)
        write(other / name, "[1]")
        assert name in refused("compare", first, other)
        write(other / name, dump(stored))


def test_no_field_of_the_metrics_harms_a_report(source, marker, tmp_path):
    run = Runs(source.runs.data, tmp_path).new("run", source.config)
    shutil.copytree(source.folder, run.folder)
    rows = [row for _, _, row in cases(source.metrics[-1], attacks(marker) + WRONG_TYPES)]
    write(run.folder / "metrics.json", "".join(f"{json.dumps(row)}\n" for row in [*rows, [], 5]))
    start = f"train.init_checkpoint={run.folder / 'model_final.pth'}"
    scored = run.sibling("scored").train("--eval-only", start)
    assert SECRET not in (scored.folder / "report.html").read_text() and not marker.exists()


@pytest.mark.parametrize(
    "text",
    [
        "model: !!python/object/apply:os.mkdir [MARKER]",
        "model: !!int text",
        "model: &itself [*itself]",
        "model: " + "[" * 60 + "]" * 60,
        "a0: &a0 {k: 1}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    ],
    ids=["code", "tag", "circle", "depth", "aliases"],
)
def test_yaml_is_only_data(source, content, marker, tmp_path, text):
    text = text.replace("MARKER", json.dumps(str(marker))) + "\ninputs_digest: 1\n"
    other = shutil.copytree(source.folder, tmp_path / "other")
    config = write(other / "config.yaml", text)
    assert str(config) in refused("train", "--config-file", config)
    assert str(config) in refused("compare", source.folder, other)
    assert compare_with_folder(RunFolder(str(other)), load_config("demo")).match is Match.DAMAGED
    assert "cannot be resumed" in refused(*resuming(source, content | {"config": text}, tmp_path))
    assert not marker.exists()


@pytest.mark.parametrize("row", [b"", b"short", INTERPOLATION, 5, None])
def test_a_damaged_row_of_the_feature_cache_is_computed_again(source, tmp_path, monkeypatch, row):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path))
    model = with_cache(restore(source.folder / "model_final.pth").model)
    images = torch.full((1, 3, 16, 16), 9, dtype=torch.uint8)
    with torch.no_grad():
        expected = model.features(images)
        with contextlib.closing(sqlite3.connect(next(tmp_path.rglob("*.sqlite")))) as database:
            database.execute("UPDATE features SET row = ?", [row])
            database.commit()
        assert torch.equal(model.features(images), expected) and model.computed == 2
