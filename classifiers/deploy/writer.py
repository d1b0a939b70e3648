"""Writes the results of a `Predictor` as a table, CSV or JSON."""

import itertools
import json
import math
import os
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from classifiers.deploy.decoding import Decoder
from classifiers.runtime.results import (
    MultiOutputPrediction,
    NumberPrediction,
    Prediction,
    ThresholdedPrediction,
    json_fields,
)
from classifiers.utils.files import write_csv

Cells = list[tuple[str, Any]]  # the title and the content of some cells of a CSV row


@dataclass(frozen=True)
class Writer:
    """Writes predictions to `file`. At least one of the results must be of a readable image.

    `csv` and `json` write each result as it arrives, without keeping them in memory.

    Attributes:
        decoder: what made the results.
        weights: `live` or `ema`, which the JSON output records.
        top_k: the number of most probable classes in a CSV row.
        every_class: give each class a probability column in CSV.
    """

    file: IO[str]
    decoder: Decoder
    weights: str
    top_k: int
    every_class: bool = False

    def table(self, results: Iterable[Prediction]) -> None:
        readable = [result for result in results if result.error is None]
        paths = [min(result.path, os.path.relpath(result.path), key=len) for result in readable]
        width = max(map(len, paths))
        for path, result in zip(paths, readable):
            unknown = "UNKNOWN  " if result.unknown else ""
            texts = (
                (f"{name}: " if name else "") + _text(own, decoder)
                for name, own, decoder in self._outputs(result)
            )
            print(f"{path:{width}}  {unknown}{' | '.join(texts)}", file=self.file)

    def csv(self, results: Iterable[Prediction]) -> None:
        rows = (self._row(result) for result in results if result.error is None)
        first = next(rows)
        contents = ([cell for _, cell in row] for row in itertools.chain([first], rows))
        write_csv(self.file, [title for title, _ in first], contents)

    def json(self, results: Iterable[Prediction]) -> None:
        for number, result in enumerate(results):
            row = {k: v for k, v in json_fields(result).items() if k != "unknown" or v is not None}
            text = textwrap.indent(json.dumps(row | {"weights": self.weights}, indent=1), " ")
            self.file.write(("," if number else "[") + "\n" + text)
        self.file.write("\n]\n")

    def _outputs(self, result: Prediction) -> Iterator[tuple[str, Prediction, Any]]:
        """Yields each output's name, result and decoder. The name is empty for an only output."""
        outputs = result.outputs if isinstance(result, MultiOutputPrediction) else {"": result}
        return zip(outputs, outputs.values(), self.decoder.outputs)

    def _row(self, result: Prediction) -> Cells:
        answers: Cells = []
        probabilities: Cells = []
        for name, own, decoder in self._outputs(result):
            prefix = f"{name}_" if name else ""
            answers += [(prefix + title, cell) for title, cell in self._answers(own, decoder)]
            if self.every_class and own.classes:
                by_class = dict(zip(own.classes, own.probabilities))
                probabilities += [
                    (f"{prefix}probability_{each}", f"{by_class[each]:.6f}")
                    for each in decoder.classes
                ]
        unknown = [] if result.unknown is None else [("unknown", str(result.unknown).lower())]
        return [("path", result.path), *answers, *unknown, *probabilities]

    def _answers(self, result: Prediction, decoder: Decoder) -> Cells:
        if isinstance(result, NumberPrediction):
            numbers = (in_digits(n, decoder, 6) for n in (result.value, *(result.interval or ())))
            return list(zip(("value", "low", "high"), numbers))
        # Without thresholds, the likeliest class is the prediction itself.
        start = 0 if isinstance(result, ThresholdedPrediction) and self.top_k > 1 else 1
        pairs = {"": (result.prediction, result.confidence)}
        for rank in range(start, min(self.top_k, len(result.classes))):
            pairs[f"_{rank + 1}"] = result.classes[rank], result.probabilities[rank]
        return [
            cell
            for end, (name, probability) in pairs.items()
            for cell in ((f"prediction{end}", name), (f"confidence{end}", f"{probability:.6f}"))
        ]


def in_digits(number: float | None, decoder: Decoder, digits: int = 3) -> str:
    """Rounds a number to the decimal place that gives its column's spread `digits` digits."""
    decimals = digits - 1 - math.floor(math.log10(decoder.part.task.targets[0].std))
    return f"{number:z.{max(decimals, 0)}f}"


def _text(result: Prediction, decoder: Decoder) -> str:
    """One output's result in the table."""
    if isinstance(result, NumberPrediction):
        value, *ends = (in_digits(n, decoder) for n in (result.value, *(result.interval or ())))
        return f"{value} ({' to '.join(ends)})" if ends else value
    guesses = (f"{name} {p:.1%}" for name, p in zip(result.classes, result.probabilities))
    labels = f"[{result.prediction}]  " if isinstance(result, ThresholdedPrediction) else ""
    return labels + ", ".join(guesses)
