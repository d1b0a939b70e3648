"""The results of a model with several outputs. Each is scored on the labels that are known."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from classifiers.checkpoint.card import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from classifiers.checkpoint.targets import Target
from classifiers.tasks.predictions.base import Cells, Predictions, ScoredOutput
from classifiers.tasks.predictions.output import OutputPredictions
from classifiers.tasks.predictions.regression import RegressionPredictions
from classifiers.tasks.predictions.single_label import SingleLabelPredictions
from classifiers.tasks.predictions.yes_no import YesNoPredictions
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.validation import validated

_KINDS: dict[str, type[OutputPredictions]] = {
    SINGLE_LABEL: SingleLabelPredictions,
    MULTI_LABEL: YesNoPredictions,
    REGRESSION: RegressionPredictions,
}
_SUSPECT_COLUMNS = ("path", "output", "label", "prediction", "label_probability", "error")


@dataclass(frozen=True)
class _StoredOutput:
    """What `compare` needs of an entry of `outputs` in eval.json."""

    task: Literal["single_label", "multi_label", "regression"]


@dataclass(kw_only=True)
class MultiOutputPredictions(Predictions):
    """`labels` is images x targets, with NaN where a label is unknown.

    Attributes:
        parts: each target's results for all images, with a 0 in place of each unknown label.
            `outputs` gives the results that can be scored.
    """

    TITLES: ClassVar = {"mean_skill": "mean skill"}
    PLAIN_NUMBERS = RegressionPredictions.PLAIN_NUMBERS | {"mean_skill", "skill"}
    LOWER_IS_BETTER = RegressionPredictions.LOWER_IS_BETTER
    PROGRESS_TITLES: ClassVar = TITLES
    CURVE_TITLES: ClassVar = TITLES | {"ema_mean_skill": "EMA"}
    COMPARED_TITLES: ClassVar = TITLES
    REPORT_WORDS: ClassVar = {
        "curve_title": "Validation skill",
        "if_broken": "their classes count as wrong, and numbers get no scores",
    }

    parts: list[Any]

    @staticmethod
    def column_name(part: int, name: str) -> str:
        """The name under which `Task.measure` passes on a column of one of its parts."""
        return f"{part}/{name}"

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], **fields: Any) -> Predictions:
        parts = []
        for number, target in enumerate(fields["targets"]):
            prefix = cls.column_name(number, "")
            own = {k.removeprefix(prefix): v for k, v in columns.items() if k.startswith(prefix)}
            own |= {"indices": fields["indices"], "paths": fields["paths"], "targets": [target]}
            parts.append(_KINDS[target.task](**own, classes=target.classes or [target.name]))
        return cls(labels=columns["labels"], losses=columns["losses"], parts=parts, **fields)

    def select(self, rows: np.ndarray) -> Predictions:
        selected: Any = super().select(rows)
        selected.parts = [part.select(rows) for part in self.parts]
        return selected

    def followed_by(self, others: Sequence[Any]) -> Predictions:
        joined: Any = super().followed_by(others)
        joined.parts = [
            part.followed_by([other.parts[number] for other in others])
            for number, part in enumerate(self.parts)
        ]
        return joined

    def _logits(self) -> list[slice]:
        ends = itertools.accumulate((len(t.logit_names) for t in self.targets), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def outputs(self) -> list[ScoredOutput]:
        outputs = []
        for target, part, logits, labels in zip(
            self.targets, self.parts, self._logits(), self.labels.T
        ):
            if len(rows := np.flatnonzero(~np.isnan(labels))):
                whole = dataclasses.replace(part, indices=self.indices, trained_on=self.trained_on)
                known = whole.select(rows)
                known.rankings = {
                    logit - logits.start: self.rankings[logit]
                    for logit in range(logits.start, logits.stop)
                    if logit in self.rankings
                }
                outputs.append(ScoredOutput(target.name, known, logits))
        return outputs

    # Metrics

    @property
    def is_broken(self) -> np.ndarray:
        return np.any([part.is_broken for part in self.parts], 0)

    def _scores_by_output(self, with_details: bool = False) -> dict[str, dict[str, Any]]:
        """An output without any known label has NaN for each score."""
        scores: dict[str, dict[str, Any]] = {}
        for target in self.targets:
            names = [*_KINDS[target.task].titles_for([target]), "skill", "loss"]
            scores[target.name] = {"task": target.task, **dict.fromkeys(names, math.nan)}
            scores[target.name]["num_images"] = 0
        for name, output, _ in self.outputs():
            entries = output.summary() | (output.details() if with_details else {})
            for key in ("num_unreadable", "unreadable", "column"):
                entries.pop(key, None)
            scores[name] |= entries | {"skill": output.skill()}
        return scores

    def summary(self) -> dict[str, Any]:
        outputs = self._scores_by_output()
        skills = [scores["skill"] for scores in outputs.values() if not math.isnan(scores["skill"])]
        has_mean = skills and not self.is_broken.any()
        mean_skill = sum(skills) / len(skills) if has_mean else math.nan
        return {"mean_skill": mean_skill, **self.common_metrics(), "outputs": outputs}

    def details(self) -> dict[str, Any]:
        return {"outputs": self._scores_by_output(with_details=True), "unreadable": self.unreadable}

    @classmethod
    def detail_keys(cls) -> tuple[str, ...]:
        return "mean_skill", "outputs", "ema_outputs", "unreadable"

    def skill(self) -> float:
        return self.summary()["mean_skill"]

    def near_chance(self) -> str:
        clauses = [(name, output.near_chance()) for name, output, _ in self.outputs()]
        if not (weak := [(name, clause) for name, clause in clauses if clause]):
            return ""
        others = f" (also {some_of(repr(name) for name, _ in weak[1:])})" if weak[1:] else ""
        return f"for the output {weak[0][0]!r}, {weak[0][1]}{others}"

    @classmethod
    def titles_for(cls, targets: Sequence[Target]) -> dict[str, str]:
        return cls.TITLES | {
            f"outputs/{target.name}/{name}": f"{target.name}: {title}"
            for target in targets
            for name, title in (
                _KINDS[target.task].titles_for([target]) | {"skill": "skill"}
            ).items()
        }

    @classmethod
    def output_headlines(cls, results: Mapping[str, Any]) -> dict[str, str]:
        def headline(scores: Mapping[str, Any]) -> str:
            kind = _KINDS[scores["task"]]
            return ", ".join(
                f"{kind.TITLES[name]} {kind.format_score(name, scores[name], 2)}"
                for name in [name for name in kind.TITLES if name != "top5_accuracy"][:2]
            )

        return {
            name: f"{headline(scores)} on {scores['num_images']:,} images"
            if scores["num_images"]
            else "no image has a known label"
            for name, scores in results["outputs"].items()
        }

    def report_sections(self) -> dict[str, dict[str, Any]]:
        return {}

    # CSV files

    def cells(self, row: int) -> Cells:
        cells: Cells = {}
        for target, part, label in zip(self.targets, self.parts, self.labels[row].tolist()):
            own = part.cells(row) | ({"label": ""} if math.isnan(label) else {})
            cells |= {f"{target.name}_{title}": cell for title, cell in own.items()}
        return cells

    def suspects(self) -> Iterator[Cells]:
        """Yields a row for each known label. The outputs take turns, since their scales differ."""
        outputs = self.outputs()
        for turn in itertools.zip_longest(*(output.predictions.suspects() for output in outputs)):
            for output, cells in zip(outputs, turn):
                if cells:
                    cells["output"] = output.name
                    yield {key: cells.get(key, "") for key in (*_SUSPECT_COLUMNS, "trained_on")}

    def class_logits(self, num_logits: int) -> list[int]:
        return [
            logits.start + logit
            for part, logits in zip(self.parts, self._logits())
            for logit in part.class_logits(logits.stop - logits.start)
        ]

    # Comparing two runs

    @classmethod
    def read_outcomes(cls, rows: Mapping[str, Cells], results: Mapping[str, Any]) -> Any:
        outcomes = {}
        for name, stored in validated(
            dict[str, _StoredOutput], results["outputs"], "outputs"
        ).items():
            known = {
                path: {"label": label, "prediction": row[f"{name}_prediction"]}
                for path, row in rows.items()
                if (label := row[f"{name}_label"])
            }
            outcomes[name, stored.task] = _KINDS[stored.task].read_outcomes(known, {})
        return outcomes

    @classmethod
    def compare(cls, a: Any, b: Any) -> dict[str, Any]:
        outputs, reasons = {}, {}
        for name, task in a | b:
            try:
                require((name, task) in a and (name, task) in b, "Only one run has this output.")
                outputs[name] = {"task": task} | _KINDS[task].compare(a[name, task], b[name, task])
            except UserError as error:
                reasons[name] = str(error)
        require(
            outputs,
            lambda _: "No output of the two runs can be compared. "
            + " ".join(f"{name}: {reason}" for name, reason in list(reasons.items())[:3]),
        )
        return {"outputs": outputs, "not_compared": reasons}

    @classmethod
    def describe_comparison(cls, result: Mapping[str, Any], titles: Sequence[str]) -> Iterator[str]:
        for side, title in zip("ab", titles):
            skill = cls.format_score("mean_skill", result.get(f"mean_skill_{side}"))
            # Means over different outputs say nothing about which run is better.
            score = "" if result["not_compared"] else f"mean skill {skill}  "
            yield f"{side.upper()}  {score}{title}"
        for name, output in result["outputs"].items():
            yield from ("", f"{name}:")
            lines = _KINDS[output["task"]].describe_comparison(output, ("", ""))
            yield from (f"  {line}" for line in lines)
        for name, reason in result["not_compared"].items():
            yield from ("", f"{name}: not compared. {reason}")
        yield ""
        yield "Each output is tested separately, so among many outputs a few may pass by chance."
