"""Pools the predictions of the folds, and writes the results of a cross-validation."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation.testing import flatten_results_dict

from classifiers.engine.tester import write_probabilities
from classifiers.evaluation.ranking import rank_images
from classifiers.outputs import run_output
from classifiers.tasks import Predictions
from classifiers.utils.files import write_json

logger = logging.getLogger(__name__)
FILES = ("cross_validation.json", "predictions.csv", "suspects.csv")


def pool(parts: Sequence[Any]) -> Predictions:
    """Joins predictions for different images, ordered by their `indices`. Rankings are dropped."""
    joined = parts[0].followed_by(parts[1:])
    pooled = joined.select(order := joined.indices.argsort())
    rows = [(part, row) for part in parts for row in range(len(part))]

    def log_odds_of(row: int) -> np.ndarray:
        part, row_in_part = rows[order[row]]
        return part.log_odds_of(row_in_part)

    pooled.log_odds_of = log_odds_of if all(part.log_odds_of for part in parts) else None
    return pooled


def pool_and_rank(parts: Sequence[Predictions]) -> Predictions:
    """Pools and ranks the predictions. All ranks must call it: each holds part of the scores."""
    pooled = pool(parts)
    pooled.rankings = rank_images(pooled.score_stores, len(pooled))
    return pooled


def write_results(
    folder: Path,
    pooled: Predictions,
    folds: Sequence[Predictions],
    others: Sequence[Predictions],
    metadata: dict[str, Any],
) -> dict[str, Any]:
    """Writes `FILES`, and returns the content of cross_validation.json.

    Args:
        pooled: the predictions of `folds`, pooled.
        others: predictions for the dataset's other splits, which count only for suspects.csv.
    """
    ranked = pool([*folds, *others])
    summaries, titles = [fold.summary() for fold in folds], pooled.titles_for(pooled.targets)
    flat = [flatten_results_dict(summary) for summary in summaries]
    mean, std = {}, {}
    for name in (*titles, "loss"):  # a fold may lack what a score needs, such as a known label
        values = [value for scores in flat if not math.isnan(value := scores.get(name, math.nan))]
        mean[name] = float(np.mean(values)) if values else math.nan
        std[name] = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
    results = {"num_folds": len(folds), "mean": mean, "std": std, "folds": summaries}
    results |= {"pooled": pooled.summary() | pooled.details(), **metadata}
    pooled.write(run_output(folder / "predictions.csv"))
    write_probabilities(folder, pooled)
    ranked.write_suspects(run_output(folder / "suspects.csv"))
    write_json(run_output(folder / "cross_validation.json"), results)

    logger.info(
        f"\nOver {len(folds)} folds of {len(pooled):,} images, mean and standard deviation:"
    )
    width = max(24, *(len(title) + 1 for title in titles.values()))
    for name, title in titles.items():
        centre, spread = (pooled.format_score(name, values[name], 2) for values in (mean, std))
        logger.info(f"  {title:{width}}{centre:>8} +- {spread}")
    logger.info(f"  {'loss':{width}}{mean['loss']:8.4f} +- {std['loss']:.4f}")
    if ranked.unreadable:
        logger.warning(f"{len(ranked.unreadable):,} images are unreadable, and in neither table.")
    logger.info(f"Wrote {', '.join(FILES)} ({len(ranked):,} images) in {folder}")
    return results
