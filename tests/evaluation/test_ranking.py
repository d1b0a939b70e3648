"""ROC-AUC, average precision, specificity and macro F1; and the evaluator's options."""

import errno
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

from classifiers import ClassificationAcc, Predictor, evaluate
from classifiers.engine.cross_validation.pooling import pool_and_rank
from classifiers.evaluation import accuracy
from classifiers.evaluation import score_store as odds
from tests.helpers import read_rows, write


def scored(logits, labels, **options):
    evaluator = ClassificationAcc(task="multi_label" if labels.dim() == 2 else None, **options)
    for outputs, targets in zip(logits.split(7), labels.split(7)):
        evaluator.process((None, targets), outputs)
    evaluator.evaluate()
    return evaluator.predictions


def made_up(classes, several, count=150):
    """With many ties, saturated and broken rows, and a last class that does not occur."""
    generator = torch.Generator().manual_seed(classes)
    labels = torch.randint(max(classes - 1, 2), (count,), generator=generator)
    truth = labels[:, None] == torch.arange(classes)
    truth = truth | truth.roll(1, 0) if several else truth
    logits = 3 * torch.randn(12, classes, generator=generator)[torch.arange(count) % 12] + 2 * truth
    logits[:20] *= 2
    logits[20], logits[21, 0], logits[22, 0] = torch.nan, -torch.inf, torch.inf
    return logits, truth.long() if several else labels, truth.numpy()


def assert_scikit_learns(found, truth, probabilities):
    decided = found.predicted
    decided = decided if decided.ndim == 2 else decided[:, None] == np.arange(truth.shape[1])
    occur, used = truth.any(0), truth.any(0) | decided.any(0)
    ranked = truth[:, occur], probabilities[:, occur]
    expected = {
        ("roc_auc", "roc_auc"): metrics.roc_auc_score(*ranked, average=None),
        ("average_precision", "mean_average_precision"): metrics.average_precision_score(
            *ranked, average=None
        ),
        ("f1", "f1_macro"): metrics.f1_score(truth[:, used], decided[:, used], average=None),
        ("specificity", "specificity"): metrics.recall_score(
            ~truth[:, used], ~decided[:, used], average=None
        ),
    }
    for (key, overall), values in expected.items():
        ours = [row[key] for row in found.per_class.values() if row[key] is not None]
        assert ours == pytest.approx(values, abs=1e-12)
        assert found.summary()[overall] == pytest.approx(values.mean(), abs=1e-12)


def probabilities_of(logits, several):
    """Rounded, so that scikit-learn does not take float64's noise for an order."""
    exact = logits.double().sigmoid() if several else logits.double().softmax(1)
    return exact.nan_to_num().logit().float().clamp(-1e9, 1e9).numpy()


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("classes", [2, 7, 40])
def test_against_scikit_learn(classes, several, monkeypatch):
    monkeypatch.setattr(accuracy, "BLOCK", 100)
    monkeypatch.setattr(odds, "_BYTES_IN_MEMORY", 500)
    monkeypatch.setattr(odds, "BLOCK", 130)
    logits, labels, truth = made_up(classes, several)
    assert_scikit_learns(scored(logits, labels), truth, probabilities_of(logits, several))


@pytest.mark.parametrize("several", [False, True])
def test_pooled_folds_are_ranked_together(several):
    logits, labels, truth = made_up(5, several)
    folds = [scored(logits[n::3], labels[n::3], probabilities=True) for n in range(3)]
    for n, fold in enumerate(folds):
        fold.indices = np.arange(n, len(labels), 3)
    found, expected = pool_and_rank(folds), probabilities_of(logits, several)
    assert_scikit_learns(found, truth, expected)
    np.testing.assert_allclose(
        [found.log_odds_of(n) for n in range(30, 150)], expected[30:], atol=1e-5
    )


def test_probabilities_that_round_to_one_keep_their_order():
    logits = torch.tensor([[0.0, 50], [0, 60], [0, 70], [0, 55]])
    found = scored(logits, torch.tensor([0, 1, 1, 0]))
    assert [row["roc_auc"] for row in found.per_class.values()] == [1, 1]


def test_the_curves_are_scikit_learns():
    logits, labels, truth = made_up(3, True)
    ranking, pair = (
        scored(logits, labels).rankings[0],
        (truth[:, 0], logits[:, 0].nan_to_num(-1e9, 1e9, -1e9)),
    )
    theirs = np.stack(metrics.roc_curve(*pair, drop_intermediate=False)[:2], 1)
    assert set(map(tuple, ranking.roc_curve())) <= set(map(tuple, theirs))
    precision, recall, _ = metrics.precision_recall_curve(*pair)
    assert set(map(tuple, ranking.precision_recall_curve()[1::2])) <= set(zip(recall, precision))


def test_one_class_alone_has_no_auc():
    summary = scored(torch.randn(5, 3), torch.zeros(5).long()).summary()
    assert np.isnan(summary["roc_auc"]) and summary["mean_average_precision"] == 1


def test_without_room_only_the_ranked_scores_go(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    logits, labels, _ = made_up(7, False)
    expected, limited = scored(logits, labels).summary(), scored(logits, labels, scratch_gb=1e-6)
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", full)
    for found in (limited, scored(logits, labels, probabilities=True)):
        assert np.isnan(found.summary()["roc_auc"]) and found.log_odds_of is None
        assert found.summary()["f1_macro"] == expected["f1_macro"]
    assert "scratch_gb" in caplog.text and "TMPDIR" in caplog.text


def test_the_scores_are_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(accuracy, "BLOCK", 50_000)
    monkeypatch.setattr(odds, "_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr(odds, "BLOCK", 50_000)
    logits, labels = torch.randn(5000, 1000), torch.arange(5000) % 1000
    tracemalloc.start()
    found = scored(logits, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.nbytes / 3 and found.summary()["roc_auc"] == pytest.approx(0.5, abs=0.03)


def test_flip_averaging_takes_the_mean_of_the_logits():
    class Net(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[0].flatten(1))

    net, images, labels = Net(48, 4), torch.randn(20, 3, 4, 4), torch.arange(20) % 4
    logits = (net((images, None)) + net((images[..., [3, 2, 1, 0]], None))) / 2
    scores = evaluate(net, [(images, labels)], ClassificationAcc(flip_averaging=True))
    assert scores["loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item())
    assert net.training


def test_a_run_writes_probabilities_and_loses_no_file(run):
    asked, file = "dataloader.evaluator.probabilities=true", run.folder / "probabilities.csv"
    write(file, "my own")
    assert "did not write it" in run.refused(asked)
    run.train("train.best_metric=roc_auc")
    assert file.read_text() == "my own" and "The best roc_auc" in run.output
    file.unlink()

    scores, rows = run.train("--eval-only", "--resume", asked).scores, read_rows(file)
    assert list(rows[0]) == ["path", "label", *(f"probability_{n}" for n in range(10))]
    predictor = Predictor(run.folder / "model_final.pth", config_file=run.config)
    results = predictor([row["path"] for row in rows], top_k=10)
    for row, result in zip(rows, results, strict=True):
        assert [float(row[f"probability_{c}"]) for c in result.classes] == pytest.approx(
            result.probabilities, abs=1e-5
        )
    table = np.array([list(row.values())[1:] for row in rows], float)
    expected = metrics.roc_auc_score(table[:, 0], table[:, 1:], multi_class="ovr")
    assert scores["roc_auc"] == pytest.approx(expected, abs=1e-3)

    run.train("--eval-only", "--resume")
    assert not file.exists() and read_rows(run.folder / "earlier/2/probabilities.csv") == rows
