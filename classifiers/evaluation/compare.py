"""Two runs, image by image."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from scipy.stats import binomtest, norm

from classifiers.checkpoint.card import LABEL_SEPARATOR, MULTI_LABEL, SINGLE_LABEL
from classifiers.config import differences
from classifiers.errors import UserError, require
from classifiers.files import read_csv

_CLASSES_SHOWN = 10


class _Outcome(NamedTuple):
    labels: frozenset[str]
    predicted: frozenset[str]

    @property
    def is_right(self) -> bool:
        return self.labels == self.predicted


def _read_run(run: Path) -> tuple[dict[str, Any], dict[str, _Outcome]]:
    """Its eval.json, and each image's outcome by its path within its dataset."""

    def names(cell: str) -> frozenset[str]:
        has_several = scores.get("task") == MULTI_LABEL
        return frozenset(filter(None, cell.split(LABEL_SEPARATOR)) if has_several else [cell])

    try:
        rows, scores = (
            read_csv(run / "predictions.csv"),
            json.loads((run / "eval.json").read_bytes()),
        )
        root = os.path.join(scores.get("root") or "", "")
        return scores, {
            row["path"].removeprefix(root): _Outcome(names(row["label"]), names(row["prediction"]))
            for row in rows
        }
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{run} holds no evaluation to compare ({error}). Give a run's output folder, with its "
            "eval.json and predictions.csv."
        ) from error


def _title(run: Path) -> str:
    """`--eval-only` may have scored other weights in this folder than the run's last."""
    weights = json.loads((run / "eval.json").read_bytes()).get("weights")
    return f"{run} (scoring {weights})" if weights else str(run)


def compare_runs(run_a: Path, run_b: Path) -> dict[str, Any]:
    """On the images that both scored under the same label. The test is McNemar's exact one."""
    (scores_a, a), (scores_b, b) = _read_run(run_a), _read_run(run_b)
    task = scores_a.get("task", SINGLE_LABEL)
    require(task == scores_b.get("task", SINGLE_LABEL), "Only one run has several labels an image.")
    pairs = [(a[path], b[path]) for path in a if path in b and a[path].labels == b[path].labels]
    require(pairs, "The two runs scored no image in common. Evaluate both on the same data.")
    count = len(pairs)
    only_a = sum(one.is_right and not other.is_right for one, other in pairs)
    only_b = sum(other.is_right and not one.is_right for one, other in pairs)
    sizes, changed = Counter(name for one, _ in pairs for name in one.labels), only_a + only_b
    # A class gains an image that it now finds or, with several labels, no longer claims wrongly.
    gained, lost = Counter[str](), Counter[str]()
    for one, other in pairs:
        for name in one.predicted ^ other.predicted:
            if name in one.labels or task == MULTI_LABEL:
                (gained if (name in other.predicted) == (name in one.labels) else lost)[name] += 1
    # Agresti and Min's interval for paired proportions: half an image more in each of four cells.
    centre = (only_b - only_a) / (count + 2)
    reach = norm.ppf(0.975) * math.sqrt(((changed + 1) / (count + 2) - centre**2) / (count + 2))
    moved = sorted(
        (n for n in sorted({*gained, *lost}) if gained[n] != lost[n]),
        key=lambda n: -abs(gained[n] - lost[n]),
    )
    files = [run / "config.yaml" for run in (run_a, run_b)]
    has_configs = all(file.is_file() for file in files)
    config = differences(*(file.read_text("utf-8") for file in files)) if has_configs else {}
    config.pop("train.output_dir", None)
    return {
        "num_images": count,
        "num_left_out": len({*a, *b}) - count,
        "accuracy_a": sum(one.is_right for one, _ in pairs) / count,
        "accuracy_b": sum(other.is_right for _, other in pairs) / count,
        "difference": (only_b - only_a) / count,
        "difference_ci95": [max(centre - reach, -1), min(centre + reach, 1)],
        "only_a_right": only_a,
        "only_b_right": only_b,
        "p_value": float(binomtest(only_b, changed).pvalue) if changed else 1.0,
        "classes": {n: {"gained": gained[n], "lost": lost[n], "support": sizes[n]} for n in moved},
        "task": task,
        **{
            f"{key}_{side}": scores[key]
            for key in ("mean_average_precision",)
            for side, scores in (("a", scores_a), ("b", scores_b))
            if key in scores and task == MULTI_LABEL
        },
        "config": config if has_configs else None,
    }


def describe_comparison(result: dict[str, Any], run_a: Path, run_b: Path) -> str:
    low, high = (100 * bound for bound in result["difference_ci95"])
    better = "B" if result["difference"] > 0 else "A"
    verdict = (
        f"{better} is better by more than noise"
        if result["p_value"] < 0.05
        else "This could be noise"
    )

    def scores(side: str) -> str:
        share, precision = result[f"accuracy_{side}"], result.get(f"mean_average_precision_{side}")
        return (
            f"accuracy {share:.2%}"
            if precision is None
            else f"exact match {share:.2%} (mAP {precision:.2%})"
        )

    lines = [
        f"A  {scores('a')}  {_title(run_a)}",
        f"B  {scores('b')}  {_title(run_b)}",
        f"B - A: {100 * result['difference']:+.2f} points (95%: {low:+.2f} to {high:+.2f}) "
        f"on {result['num_images']:,} images",
        f"{verdict}: only A is right on {result['only_a_right']:,} and only B on "
        f"{result['only_b_right']:,}, p = {result['p_value']:.3g} (McNemar's paired test).",
        "That covers the choice of images, not the luck of the training seed.",
    ]
    if result["num_left_out"]:
        lines.append(
            f"warning: {result['num_left_out']:,} images are in one run only, or relabelled."
        )
    lines += ["", "Classes that moved most:" if result["classes"] else "No class moved."]
    for name, row in list(result["classes"].items())[:_CLASSES_SHOWN]:
        lines.append(f"  {row['gained'] - row['lost']:+4d} of {row['support']:<6,}{name}")
    config = result["config"]
    nothing = "A config.yaml is missing." if config is None else "The configs are the same."
    lines += ["", "Config, A -> B:" if config else nothing]
    lines += [f"  {key}: {old!r} -> {new!r}" for key, (old, new) in (config or {}).items()]
    return "\n".join(lines)
