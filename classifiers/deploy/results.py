"""What a `Predictor` says of an image, and that as a table, CSV or JSON."""

import itertools
import json
import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from classifiers.checkpoint.card import LABEL_SEPARATOR
from classifiers.files import write_csv


@dataclass
class Prediction:
    """The likeliest classes of one image, best first; or none, and an `error`.

    `unknown` says whether the image is unlike the training images, if that was asked.
    """

    path: str
    classes: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    error: str | None = None
    unknown: bool | None = None

    @property
    def prediction(self) -> str | None:
        return self.classes[0] if self.classes else None

    @property
    def confidence(self) -> float | None:
        return self.probabilities[0] if self.probabilities else None


@dataclass
class ThresholdedPrediction(Prediction):
    """For several labels an image, or calibrated thresholds. `labels` are the predicted classes,
    which may be none, and need not be the likeliest. All are among `classes`."""

    labels: list[str] = field(default_factory=list)
    least_confidence: float | None = None  # among the answers that were given

    @property
    def prediction(self) -> str:
        return LABEL_SEPARATOR.join(self.labels)

    @property
    def confidence(self) -> float | None:
        return self.least_confidence


@dataclass(frozen=True)
class Writer:
    """Its methods take results of which at least one is readable, and `csv` and `json` keep none.

    Attributes:
        every_class: in CSV, these get a column each for their probability.
    """

    file: IO[str]
    weights: str
    top_k: int
    every_class: Sequence[str] = ()

    def table(self, results: Iterable[Prediction]) -> None:
        good = [result for result in results if result.classes]
        paths = [min(result.path, os.path.relpath(result.path), key=len) for result in good]
        width = max(map(len, paths))
        for path, result in zip(paths, good):
            guesses = (f"{name} {p:.1%}" for name, p in zip(result.classes, result.probabilities))
            labels = f"[{result.prediction}]  " if hasattr(result, "labels") else ""
            unknown = "UNKNOWN  " if result.unknown else ""
            print(f"{path:{width}}  {unknown}{labels}{', '.join(guesses)}", file=self.file)

    def csv(self, results: Iterable[Prediction]) -> None:
        good = (result for result in results if result.classes)
        first = next(good)
        # Without thresholds, the likeliest class is the prediction itself.
        start = 0 if hasattr(first, "labels") and self.top_k > 1 else 1
        ranks = range(start, min(self.top_k, len(first.classes)))
        suffixes = ["", *(f"_{rank + 1}" for rank in ranks)]
        header = ["path", *(key + end for end in suffixes for key in ("prediction", "confidence"))]
        header += [] if first.unknown is None else ["unknown"]
        header += [f"probability_{name}" for name in self.every_class]

        def row(result: Prediction) -> list[str | None]:
            pairs = [(result.prediction, result.confidence)]
            pairs += [(result.classes[rank], result.probabilities[rank]) for rank in ranks]
            cells = [result.path, *(cell for name, p in pairs for cell in (name, f"{p:.6f}"))]
            cells += [] if result.unknown is None else [str(result.unknown).lower()]
            by_name = dict(zip(result.classes, result.probabilities))
            return cells + [f"{by_name[name]:.6f}" for name in self.every_class]

        write_csv(self.file, header, map(row, itertools.chain([first], good)))

    def json(self, results: Iterable[Prediction]) -> None:
        for number, result in enumerate(results):
            row: dict[str, Any] = {"prediction": result.prediction, "confidence": result.confidence}
            row |= {k: v for k, v in vars(result).items() if k != "unknown" or v is not None}
            text = textwrap.indent(json.dumps(row | {"weights": self.weights}, indent=1), " ")
            self.file.write(("," if number else "[") + "\n" + text)
        self.file.write("\n]\n")
