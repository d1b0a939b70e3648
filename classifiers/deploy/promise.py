"""Reports the precision or recall that thresholds guarantee, or why the data cannot confirm it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from classifiers.solver.aims import Aim
from classifiers.solver.evidence import Evidence
from classifiers.tasks.metrics import wilson_interval
from classifiers.utils.errors import Spelling, some_of, user_error

_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class Promise:
    """The counts that confirm a precision or recall aim.

    Attributes:
        counts: for each class, its threshold, the hits and trials of its precision, and the hits
            and trials of its recall.
        num_groups: the number of independent images, if that is fewer than all of the images.
    """

    aim: Aim
    counts: dict[str, tuple[float, tuple[int, int], tuple[int, int]]]
    num_groups: int | None = None

    def __str__(self) -> str:
        scope = (
            f"the {len(self.counts):,} classes together" if len(self.counts) > 1 else "the class"
        )
        lines = [f"With 90% confidence, {self.aim} holds on new images like these, for {scope}."]
        if self.num_groups:
            lines.append(
                f"Images of one group, or copies, are not independent, so one of each of the "
                f"{self.num_groups:,} groups is counted."
            )
        titles = (f"{score} (95% interval)" for score in ("precision", "recall"))
        lines.append("  threshold  {:40}{:40}class".format(*titles))
        by_recall = sorted(self.counts.items(), key=lambda item: item[1][2][0] / item[1][2][1])
        for name, (threshold, precision, recall) in by_recall[:_CLASSES_SHOWN]:
            lines.append(f"  {threshold:9.4f}  {_share(*precision):40}{_share(*recall):40}{name}")
        if len(by_recall) > _CLASSES_SHOWN:
            lines.append(f"  and {len(by_recall) - _CLASSES_SHOWN:,} classes with a higher recall")
        return "\n".join(lines)


def _share(hits: int, trials: int) -> str:
    if not trials:
        return "0 of 0"
    low, high = wilson_interval(hits, trials)
    return f"{hits:,} of {trials:,}, {hits / trials:.1%} ({low:.1%} to {high:.1%})"


def promise_of(
    evidence: Evidence,
    aim: Aim,
    thresholds: dict[int, float | None],
    classes: Sequence[str],
) -> Promise:
    """Returns the counts behind the thresholds.

    Raises:
        UserError: if a class in `thresholds` has None, because the aim was not confirmed for it.
    """
    is_grouped = evidence.size < len(evidence.truth)
    confirmed = {
        label: threshold for label, threshold in thresholds.items() if threshold is not None
    }
    if failed := [label for label in thresholds if label not in confirmed]:
        unit = "groups of images" if is_grouped else "images"
        names = [classes[label] for label in confirmed]
        failed_names = {label: classes[label] for label in failed}
        raise user_error(lambda say: _refusal(evidence, aim, failed_names, names, unit, say))
    counts = {
        classes[label]: (
            threshold,
            evidence.counts(label, threshold, "precision"),
            evidence.counts(label, threshold, "recall"),
        )
        for label, threshold in confirmed.items()
    }
    return Promise(aim, counts, evidence.size if is_grouped else None)


def _refusal(
    evidence: Evidence,
    aim: Aim,
    failed: dict[int, str],
    confirmed: list[str],
    unit: str,
    say: Spelling,
) -> str:
    """Explains which classes miss the aim, and what the user can do about it."""
    lines = [
        f"These {evidence.size:,} {unit} cannot confirm {aim} for {some_of(failed.values())}, so "
        "nothing was written."
    ]
    levels = {label: evidence.highest_level(label, aim) for label in failed}
    for label in sorted(failed, key=lambda label: levels[label] or 0)[:_CLASSES_SHOWN]:
        outlook = _outlook(evidence, aim, label, unit)
        confirmed_level = f"{aim.score}={levels[label]:g}" if levels[label] else "no level"
        lines.append(f"  {failed[label]}: {outlook}. These confirm {confirmed_level}.")
    if len(failed) > _CLASSES_SHOWN:
        lines.append(f"  and {len(failed) - _CLASSES_SHOWN:,} more classes")
    options = [f"Give more {unit} (the estimates assume that the model does as well on them)"]
    if lowest := min(level or 0 for level in levels.values()):
        options.append(f"lower the aim to {aim.score}={lowest:g}")
    if confirmed:
        options.append(f"name only classes that reach it with {say.classes} ({some_of(confirmed)})")
    elif len(failed) > 1:
        options.append(
            f"name only the classes that matter with {say.classes} (fewer need fewer images)"
        )
    return "\n".join([*lines, ", or ".join(options) + "."])


def _outlook(evidence: Evidence, aim: Aim, label: int, unit: str) -> str:
    """Says whether more images would confirm the aim for a class, and about how many."""
    if size := evidence.size_needed(label, aim):
        return f"needs about {_rounded_up(size):,} {unit} in all, or more"
    level = aim.level or 1
    if aim.score == "recall" or (best := evidence.best_precision(label)) > level:
        return f"needs far more {unit}"
    reached = f"the model reaches only {best:.1%} here"
    if evidence.rules_out_precision(label, level):
        return f"{reached}, so more {unit} are unlikely to help"
    return f"{reached}, on too few {unit} to tell whether more would help"


def _rounded_up(number: float) -> int:
    """Rounds up to two significant digits."""
    step = 10 ** max(int(math.log10(number)) - 1, 0)
    return math.ceil(number / step) * step
