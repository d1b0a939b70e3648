import pytest
import torch
from sklearn import metrics

from classifiers import ClassificationAcc
from classifiers.utils.errors import UserError


def score(logits, labels, batch=7):
    evaluator = ClassificationAcc()
    evaluator.reset()
    for outputs, targets in zip(logits.split(batch), labels.split(batch)):
        evaluator.process((None, targets), outputs)
    return evaluator.evaluate()


def test_against_scikit_learn():
    torch.manual_seed(0)
    labels = torch.randint(12, (100,))
    logits = torch.randn(100, 12) + torch.eye(12)[labels]
    probabilities, classes = logits.double().softmax(1), range(12)
    assert score(logits, labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, logits.argmax(1)),
            "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5, labels=classes),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, logits.argmax(1)),
            "f1_macro": metrics.f1_score(labels, logits.argmax(1), average="macro"),
            "roc_auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "mean_average_precision": metrics.average_precision_score(labels, probabilities),
            "specificity": metrics.recall_score(
                1 - torch.eye(12)[labels], 1 - torch.eye(12)[logits.argmax(1)], average="macro"
            ),
            "loss": metrics.log_loss(labels, probabilities, labels=classes),
            "num_images": 100,
            "num_unreadable": 0,
        }
    )


def test_fewer_than_five_classes():
    results = score(torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([0, 1]))
    assert (results["accuracy"], results["top5_accuracy"]) == (0.5, 1)


def test_nan_is_never_right():
    results = score(torch.full((3, 2), torch.nan), torch.tensor([0, 0, 1]))
    assert (results["accuracy"], results["top5_accuracy"]) == (0, 0)


def test_no_score_without_images_or_with_impossible_labels():
    with pytest.raises(UserError, match="no images"):
        ClassificationAcc().evaluate()
    with pytest.raises(UserError, match="2 outputs"):
        score(torch.zeros(1, 2), torch.tensor([2]))
