"""The evaluation loop, and the files that it writes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm
from torch import nn
from tqdm import tqdm

from classifiers.config import build
from classifiers.data import Batch, EvalLoader, ImageDataset
from classifiers.device.distributed import copy_from_main, gather_all, start_maximum
from classifiers.engine import datasets
from classifiers.engine.job import Job
from classifiers.engine.length import length_of
from classifiers.engine.progress import shows_bars
from classifiers.engine.signals import Stopped
from classifiers.evaluation import ClassificationAcc, Predictions
from classifiers.evaluation.metrics import details
from classifiers.evaluation.report import write_report
from classifiers.files import write_json

logger = logging.getLogger(__name__)
_END = object()


class Tester:
    """Scores models on one loader. All ranks must call it together.

    `recorded` holds `class_names` and, for our own runs, `dataset`, as checkpoints do.
    """

    def __init__(self, job: Job, loader: Any, recorded: dict[str, Any]) -> None:
        self.loader, self.dataset = loader, getattr(loader, "dataset", None)
        self.classes, self.evaluator = recorded["class_names"], job.cfg.dataloader.evaluator
        self.trained_on = datasets.trained_on(self.dataset, recorded.get("dataset", {}))
        if self.trained_on is not None and self.trained_on.any():
            logger.warning(
                f"{self.trained_on.sum():,} of the {len(self.trained_on):,} images to score are "
                "training images, so the scores will be too good."
            )
        self.precision, self.folder, self.stop = job.test_precision, job.folder.path, job.stop
        self.predictions: Predictions | None = None
        self.results: dict[str, Any] = {}
        self._written: dict[str, Any] = {}
        self._new_evaluator()  # so that a mistake in it shows before training

    def _new_evaluator(self) -> DatasetEvaluator:
        evaluator = build(self.evaluator)
        if isinstance(evaluator, ClassificationAcc):
            evaluator.classes = evaluator.classes or self.classes or []
        return evaluator if hasattr(evaluator, "process") else DatasetEvaluators(list(evaluator))

    def __call__(
        self, model: nn.Module, ema: nn.Module | None = None, **facts: Any
    ) -> dict[str, Any]:
        """Returns the results, with those of `ema` under `ema_*`. `facts` go into eval.json."""
        models = {"": model} | ({"ema_": ema} if ema is not None else {})
        results: dict[str, Any] = {}
        for prefix, net in reversed(models.items()):  # the live weights last: theirs are kept
            evaluator = self._new_evaluator()
            scores = self._score(net, evaluator)
            shared = ("num_images", "num_unreadable") if prefix else ()
            results = {prefix + k: v for k, v in scores.items() if k not in shared} | results
        self.results = gather_all(results)[0]  # many evaluators answer only on rank 0
        parts = getattr(evaluator, "_evaluators", [evaluator])
        ours = (part.predictions for part in parts if isinstance(part, ClassificationAcc))
        self.predictions = next(ours, None)
        self._check_count()
        logger.info(f"Evaluation: {describe(self.results)}")
        if comm.is_main_process():
            self._write(facts)
        return self.results

    def _score(self, model: nn.Module, evaluator: DatasetEvaluator) -> dict[str, Any]:
        """Unlike detectron2's loop, this never waits for the device, and can be stopped."""
        # Each rank has its own BatchNorm statistics, and rank 0's are the ones that are saved.
        copy_from_main(model.buffers(), self.precision.device)
        evaluator.reset()
        total = length_of(self.loader)
        bar = tqdm(self.loader, "evaluating", total, leave=False, disable=not shows_bars())
        batches = iter(bar)
        with bar, inference_context(model), torch.no_grad():
            while True:
                data: Any = next(batches, _END)
                signal, anyone_has_more = start_maximum(self.stop.number, data is not _END)()
                if signal:
                    raise Stopped(signal)
                if not anyone_has_more:
                    break
                if isinstance(data, Batch) and not data.indices:  # all of it unreadable
                    evaluator.process(data, torch.empty(0, 1))
                elif data is not _END:
                    with self.precision.autocast():
                        outputs = model(data)
                    evaluator.process(data, outputs)
        if isinstance(self.loader, EvalLoader):
            self.loader.unreadable.share()
        return _plain(evaluator.evaluate() or {})

    def _check_count(self) -> None:
        expected, found = length_of(self.dataset), self.predictions
        if found and expected not in (None, len(found) + len(found.unreadable)):
            logger.warning(
                f"The test loader gave {len(found):,} images of {expected:,}, so the "
                "scores are not the dataset's. classifiers.build_data_loader gives each image once."
            )

    def _write(self, facts: dict[str, Any]) -> None:
        self._written = self.results | facts | {"dataset": datasets.describe(self.loader)}
        if isinstance(self.dataset, ImageDataset):
            self._written["root"] = self.dataset.catalog.base
        if found := self.predictions:
            if self.trained_on is not None:
                found.trained_on = self.trained_on[found.indices]
                self._written["num_trained_on"] = int(found.trained_on.sum())
            self._written |= details(found)
            found.write(self.folder / "predictions.csv")
        write_json(self.folder / "eval.json", self._written)

    def report(self, metrics: list[dict[str, float]]) -> None:
        """Writes the page for the latest evaluation."""
        if comm.is_main_process():
            page = write_report(self.folder, self._written, metrics, self.predictions, self.dataset)
            logger.info(f"Report: {page}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def describe(results: dict[str, Any]) -> str:
    if not {"accuracy", "top5_accuracy", "loss", "num_images", "num_unreadable"} <= results.keys():
        return str(results)

    def scores(prefix: str) -> str:
        top1, top5, loss = (results[prefix + key] for key in ("accuracy", "top5_accuracy", "loss"))
        return f"top-1 accuracy {top1:.2%}, top-5 {top5:.2%}, loss {loss:.4f}"

    text = f"{scores('')} on {results['num_images']:,} images"
    if results["num_unreadable"]:
        text += f" ({results['num_unreadable']:,} more are unreadable)"
    return text + (f"; EMA weights: {scores('ema_')}" if "ema_accuracy" in results else "")
