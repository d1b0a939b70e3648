"""Which weights and which images a run's results are about."""

import shutil
import signal

import pytest
from detectron2.engine import HookBase

from classifiers import Predictor, get_config
from classifiers.config import load_config
from classifiers.engine import tester
from classifiers.utils.errors import Stopped, UserError
from tests.helpers import write


@pytest.fixture
def with_test(run, own_digits):
    """The digits, with a quarter of the training images moved to `test`."""
    for file in sorted(own_digits.glob("train/*/*"))[::4]:
        write(own_digits / "test" / file.parent.name / file.name, file.read_bytes())
        file.unlink()
    run.runs.data = own_digits
    return run


def report_of(run):
    return (run.folder / "report.html").read_text()


def test_the_test_split_is_scored_once_with_the_final_weights(with_test):
    run = with_test.train()
    test, weights = run.scores["test"], run.folder / "model_final.pth"
    results = Predictor(weights, run.config)(run.runs.data / "test")
    right = [result.classes[0] == result.path.split("/")[-2] for result in results]
    assert (test["num_images"], test["num_left_out"]) == (40, 0)
    assert test["accuracy"] == pytest.approx(sum(right) / 40) and len(test["per_class"]) == 10
    assert run.output.count("Test split:") == 1 and "<h2>Test split" in report_of(run)
    assert run.scores["weights"] == "model_final.pth" and "model_final.pth after" in report_of(run)
    assert all("/val/" in row["path"] for row in run.predictions)
    assert not any("test" in key for line in run.metrics for key in line)
    assert run.train("--eval-only", "--resume").scores["test"] == test


def test_a_stop_while_the_test_split_is_scored_changes_nothing(with_test, monkeypatch):
    def stop(*arguments):
        raise Stopped(signal.SIGTERM)

    run, keys = with_test, ["train.patience=1", "train.eval_period=2", "optimizer.lr=0"]
    with monkeypatch.context() as patch:
        patch.setattr(tester.Tester, "score_test", stop)
        assert run.attempt(*keys).code == 128 + signal.SIGTERM
    whole = run.sibling("whole").train(*keys)
    run.train("--resume", *keys).assert_equals(whole)
    assert run.scores == whole.scores and "test" in run.scores


@pytest.mark.parametrize("fault", ["unlabelled", "unknown class", "unreadable"])
def test_an_unusable_test_split_does_not_fail_the_run(with_test, fault):
    test = with_test.runs.data / "test"
    if fault == "unknown class":
        (test / "3").rename(test / "cat")
    for file in sorted(test.glob("*/*")):
        if fault == "unlabelled":
            file.rename(test / f"{file.parent.name}{file.name}")
        elif fault == "unreadable":
            write(file, b"")
    for folder in filter(lambda path: path.is_dir() and fault == "unlabelled", test.iterdir()):
        shutil.rmtree(folder)
    run = with_test.train("train.max_iter=1")
    assert "test" not in run.scores and run.scores["test_not_scored"] in run.output
    assert "test split was not scored" in report_of(run)


def test_training_images_are_left_out_of_the_test_split_and_counted(with_test):
    run = with_test.train("train.max_iter=1")
    for file in sorted(run.runs.data.glob("train/3/*"))[:2]:
        write(run.runs.data / "test/3" / f"copy{file.name}", file.read_bytes())
    test = run.train("--eval-only", "--resume").scores["test"]
    assert (test["num_images"], test["num_left_out"], run.scores["num_left_out"]) == (40, 2, 0)
    assert "2 more left out" in run.output and "2 more images were left out" in report_of(run)


def test_a_fold_goes_without_the_test_split(with_test):
    run = with_test.train("train.max_iter=1", "dataloader.train.dataset.folds=2")
    assert not {"test", "test_not_scored"} & run.scores.keys()


def test_better_earlier_weights_are_named_as_selected(run):
    run.train("train.best_metric=val_loss", "train.lower_is_better=false", "train.eval_period=5")
    best, losses = (
        run.scores["selected_best"],
        [m["val_loss"] for m in run.metrics if "val_loss" in m],
    )
    assert best["score"] == max(losses) > best["final_score"] == run.scores["loss"]
    assert best["iteration"] == run.checkpoint("model_best.pth")["iteration"]
    assert "optimistic" in run.output and "optimistic" in report_of(run)


class EndEarly(HookBase):
    def after_step(self):
        self.trainer.is_last = self.trainer.iter == 6


def test_the_scores_are_of_the_final_weights_when_a_hook_ends_the_run(run, tmp_path):
    text = f"from {__name__} import EndEarly\ntrain.hooks = [L(EndEarly)()]\n"
    run.config = write(tmp_path / "config.py", run.config.read_text() + text)
    run.train("train.eval_period=5")
    assert run.scores["iteration"] == run.checkpoint()["iteration"] == 6


def test_a_loader_that_drops_images_gives_no_score(run, tmp_path):
    text = (
        "import torch\nfrom torchvision.transforms import PILToTensor\n"
        "dataloader.test.dataset.transform = L(PILToTensor)()\n"
        "dataloader.test = L(torch.utils.data.DataLoader)("
        "dataset=dataloader.test.dataset, batch_size=7, drop_last=True)\n"
    )
    run.config = write(tmp_path / "config.py", run.config.read_text() + text)
    assert "gave 35 images, but its dataset has 40" in run.refused("train.max_iter=1")


def test_a_misspelt_key_is_refused_unless_the_config_uses_it():
    cfg = get_config("demo")
    cfg.train.epoch = 3
    with pytest.raises(UserError, match=r"train.epoch .* Did you mean epochs"):
        load_config(cfg)
    cfg.train.epochs = "${.epoch}"
    assert load_config(cfg).train.epochs == 3
