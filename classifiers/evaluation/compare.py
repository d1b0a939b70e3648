"""Two runs, image by image."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

from scipy.stats import binomtest, norm

from classifiers.config import differences
from classifiers.errors import UserError, require
from classifiers.files import read_csv

_CLASSES_SHOWN = 10


def _outcomes(run: Path) -> dict[str, tuple[str, bool]]:
    """Each image's label and whether it was right, by its path within its dataset."""
    try:
        rows = read_csv(run / "predictions.csv")
        root = json.loads((run / "eval.json").read_bytes()).get("root") or ""
        return {
            row["path"].removeprefix(os.path.join(root, "")): (
                row["label"],
                row["label"] == row["prediction"],
            )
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
    a, b = _outcomes(run_a), _outcomes(run_b)
    pairs = [(*a[path], b[path][1]) for path in a if path in b and a[path][0] == b[path][0]]
    require(pairs, "The two runs scored no image in common. Evaluate both on the same data.")
    count = len(pairs)
    gained = Counter(label for label, in_a, in_b in pairs if in_b and not in_a)
    lost = Counter(label for label, in_a, in_b in pairs if in_a and not in_b)
    sizes, changed = Counter(label for label, _, _ in pairs), gained.total() + lost.total()
    # Agresti and Min's interval for paired proportions: half an image more in each of four cells.
    centre = (gained.total() - lost.total()) / (count + 2)
    reach = norm.ppf(0.975) * math.sqrt(((changed + 1) / (count + 2) - centre**2) / (count + 2))
    moved = sorted(
        (n for n in sizes if gained[n] != lost[n]), key=lambda n: -abs(gained[n] - lost[n])
    )
    files = [run / "config.yaml" for run in (run_a, run_b)]
    has_configs = all(file.is_file() for file in files)
    config = differences(*(file.read_text("utf-8") for file in files)) if has_configs else {}
    config.pop("train.output_dir", None)
    return {
        "num_images": count,
        "num_left_out": len({*a, *b}) - count,
        "accuracy_a": sum(in_a for _, in_a, _ in pairs) / count,
        "accuracy_b": sum(in_b for _, _, in_b in pairs) / count,
        "difference": (gained.total() - lost.total()) / count,
        "difference_ci95": [max(centre - reach, -1), min(centre + reach, 1)],
        "only_a_right": lost.total(),
        "only_b_right": gained.total(),
        "p_value": float(binomtest(gained.total(), changed).pvalue) if changed else 1.0,
        "classes": {n: {"gained": gained[n], "lost": lost[n], "support": sizes[n]} for n in moved},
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
    lines = [
        f"A  accuracy {result['accuracy_a']:.2%}  {_title(run_a)}",
        f"B  accuracy {result['accuracy_b']:.2%}  {_title(run_b)}",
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
