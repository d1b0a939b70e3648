"""`Predictions`, the base class for an evaluation's per-image results. Each task subclasses it."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from classifiers.checkpoint.targets import Target
from classifiers.tasks.metrics import Ranking, format_number
from classifiers.utils.files import Place, atomic_write, write_csv

Cells = dict[str, str]  # one row of a CSV file, by the columns' titles


class Measurements(NamedTuple):
    """What `Task.measure` computes for some images.

    Attributes:
        columns: for `Predictions.from_columns`, each with a row for each image.
        log_odds: images x logits, the log-odds of each probability.
        truth: images x logits, a mask of the classes that each image is known to have.
        unknown: images x logits, a mask of the unknown labels. None if the task has none.
    """

    columns: dict[str, torch.Tensor]
    log_odds: torch.Tensor
    truth: torch.Tensor
    unknown: torch.Tensor | None = None


class ScoredOutput(NamedTuple):
    """The results of one of a model's outputs, for the images whose label for it is known."""

    name: str  # empty if the model has no other output
    predictions: Any  # an `OutputPredictions`
    logits: slice = slice(0, None)


@dataclass(kw_only=True)
class Predictions(ABC):
    """An evaluation's results. The arrays have a row for each image, in the dataset's order.

    Attributes:
        indices: each image's index in its dataset.
        classes: the name of each logit.
        targets: the predicted columns, for the tasks that have them.
        unreadable: for each path that could not be read, the reason.
        trained_on: marks the images that the model was trained on. None if that is not known.
        rankings: the curves of each class that occurs.
        score_stores: this process's share of the scores that `rankings` was computed from.
        log_odds_of: returns every class's log-odds for a row. It is set only on rank 0, and only
            if probabilities.csv was asked for.
    """

    # The metrics, with their titles. The log shows the first two.
    TITLES: ClassVar[dict[str, str]]
    # Those that only some models have.
    OPTIONAL: ClassVar[frozenset[str]] = frozenset()
    # Those that are shown as they are. The others go from 0 to 1, and are shown in percent.
    PLAIN_NUMBERS: ClassVar[frozenset[str]] = frozenset()
    LOWER_IS_BETTER: ClassVar[frozenset[str]] = frozenset()
    # The metrics in the progress line, with their short titles.
    PROGRESS_TITLES: ClassVar[dict[str, str]]
    # The metrics in the report's chart of validation scores, with their short titles.
    CURVE_TITLES: ClassVar[dict[str, str]]
    # The metrics of eval.json that `compare` shows beside its own, with their short titles.
    COMPARED_TITLES: ClassVar[dict[str, str]] = {}
    # The phrases of report.html and of the log that depend on the task.
    REPORT_WORDS: ClassVar[dict[str, str]]

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    losses: np.ndarray
    classes: Sequence[str] = ()
    targets: Sequence[Target] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    trained_on: np.ndarray | None = None
    rankings: dict[int, Ranking] = field(default_factory=dict)
    score_stores: list[Any] = field(default_factory=list)
    log_odds_of: Callable[[int], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    # Making, dividing and joining

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], **fields: Any) -> "Predictions":
        """Builds the results from the columns of `Task.measure`, and this class's own fields."""
        return cls(**columns, **fields)

    def select(self, rows: np.ndarray) -> "Predictions":
        """Returns the results in these rows, without rankings or probabilities."""
        arrays: dict[str, Any] = {name: array[rows] for name, array in self._arrays().items()}
        paths = [self.paths[row] for row in rows.tolist()]
        return dataclasses.replace(self, paths=paths, rankings={}, log_odds_of=None, **arrays)

    def followed_by(self, others: Sequence[Any]) -> "Predictions":
        """Appends the results for other images, and drops the rankings and probabilities."""
        parts = [self, *others]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in self._arrays()
        }
        return dataclasses.replace(
            self,
            paths=[path for part in parts for path in part.paths],
            unreadable=dict(sorted(item for part in parts for item in part.unreadable.items())),
            rankings={},
            score_stores=[store for part in parts for store in part.score_stores],
            log_odds_of=None,
            **arrays,
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def outputs(self) -> list[ScoredOutput]:
        """Returns the results of each output that has a known label. Most tasks have one."""
        return [ScoredOutput("", self)]

    # Metrics

    @property
    @abstractmethod
    def is_broken(self) -> np.ndarray:
        """Marks the images whose logits were not finite."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Returns the metrics of `TITLES`, with `loss`, `num_images` and `num_unreadable`."""

    def common_metrics(self) -> dict[str, Any]:
        """The part of `summary` that is computed in the same way for every task."""
        return {
            "loss": float(self.losses.mean(dtype=np.float64)),
            "num_images": len(self),
            "num_unreadable": len(self.unreadable),
        }

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """Returns the entries that eval.json has in addition to the `summary`."""

    @classmethod
    @abstractmethod
    def detail_keys(cls) -> tuple[str, ...]:
        """The keys of `details`. The first is one that no custom evaluator is likely to give."""

    @abstractmethod
    def skill(self) -> float:
        """A score that is 0 for guessing and 1 for perfect predictions, or NaN if undefined."""

    @abstractmethod
    def near_chance(self) -> str:
        """If the predictions are hardly better than guesses, gives the evidence as a clause."""

    # Naming and showing metrics. A nested one is named as in metrics.json: `outputs/age/mae`.

    @classmethod
    def titles_for(cls, targets: Sequence[Target]) -> dict[str, str]:
        """The metrics that an uncalibrated model of these targets gets, with their titles."""
        return cls.TITLES

    @classmethod
    def is_lower_better(cls, name: str) -> bool:
        return _last_part(name) in cls.LOWER_IS_BETTER

    @classmethod
    def format_score(cls, name: str, value: float | None, decimals: int = 1) -> str:
        """Formats a metric as a plain number, or in percent with so many `decimals`."""
        if value is None or math.isnan(value):
            return "–"
        is_plain = _last_part(name) in cls.PLAIN_NUMBERS
        return format_number(value) if is_plain else f"{value:.{decimals}%}"

    @classmethod
    def headline(cls, results: Mapping[str, Any], prefix: str = "") -> str:
        """The first two metrics, as the log shows them. `prefix` may be `ema_`."""
        return ", ".join(
            f"{title} {cls.format_score(name, results[prefix + name], 2)}"
            for name, title in list(cls.TITLES.items())[:2]
        )

    @classmethod
    def output_headlines(cls, results: Mapping[str, Any]) -> dict[str, str]:
        """The `headline` of each output, if the model has several."""
        return {}

    # The report

    def report_titles(self) -> dict[str, str]:
        """The part of `TITLES` that the report shows, where the results have them."""
        return self.TITLES

    @abstractmethod
    def report_sections(self) -> dict[str, dict[str, Any]]:
        """Maps templates in reporting/templates to their values, which they get as `section`."""

    # CSV files

    @abstractmethod
    def cells(self, row: int) -> Cells:
        """Returns one image's row of predictions.csv, without its path."""

    @abstractmethod
    def suspects(self) -> Iterator[Cells]:
        """Yields the rows of suspects.csv, from the label that is most likely to be wrong."""

    def write(self, path: Place) -> None:
        """Writes predictions.csv."""
        _write_rows(path, ({"path": name} | self.cells(n) for n, name in enumerate(self.paths)))

    def write_suspects(self, path: Place) -> None:
        """Writes suspects.csv."""
        _write_rows(path, self.suspects())

    def name(self, logit: int) -> str:
        """Returns a class's name, or its number if it has none."""
        return self.classes[logit] if 0 <= logit < len(self.classes) else str(logit)

    def class_logits(self, num_logits: int) -> list[int]:
        """The logits that have a probability."""
        return list(range(num_logits))

    def write_probabilities(self, path: Place) -> None:
        """Writes probabilities.csv, for which `log_odds_of` must be set."""
        log_odds_of: Any = self.log_odds_of
        logits = np.array(self.class_logits(len(log_odds_of(0))), int)
        titles = [key for key in self.cells(0) if key.endswith(("label", "unknown"))]

        def row_of(row: int) -> list[str]:
            cells = self.cells(row)
            probabilities = expit(log_odds_of(row)[logits].astype(float)).tolist()
            labels = (cells[title] for title in titles)
            return [self.paths[row], *labels, *map("{:.6f}".format, probabilities)]

        header = ["path", *titles, *(f"probability_{self.name(n)}" for n in logits.tolist())]
        with atomic_write(path, text=True) as file:
            write_csv(file, header, map(row_of, range(len(self))))

    # Comparing two runs

    @classmethod
    @abstractmethod
    def read_outcomes(cls, rows: Mapping[str, Cells], results: Mapping[str, Any]) -> Any:
        """Parses the rows of predictions.csv, which come by path. `results` is eval.json.

        Raises:
            KeyError, ValueError: the files are damaged.
        """

    @classmethod
    @abstractmethod
    def compare(cls, a: Any, b: Any) -> dict[str, Any]:
        """Compares two results of `read_outcomes`, on the images that have one label in both."""

    @classmethod
    @abstractmethod
    def describe_comparison(cls, result: Mapping[str, Any], titles: Sequence[str]) -> Iterator[str]:
        """Yields the console's lines for a result of `compare`. `titles` name the two runs."""


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].removeprefix("ema_")


def _write_rows(path: Place, rows: Iterable[Cells]) -> None:
    """Writes rows that all have the same columns. There is at least one."""
    first = next(rest := iter(rows))
    values = (list(row.values()) for part in ([first], rest) for row in part)
    with atomic_write(path, text=True) as file:
        write_csv(file, list(first), values)
