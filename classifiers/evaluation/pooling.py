"""The results of a cross-validation, from those of its folds."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.evaluation.accuracy import RESULTS
from classifiers.evaluation.metrics import details
from classifiers.evaluation.predictions import Scored
from classifiers.evaluation.ranking import rank_images
from classifiers.evaluation.report import write_suspects
from classifiers.evaluation.tester import write_probabilities
from classifiers.files import write_json

logger = logging.getLogger(__name__)
FILES = {
    "cross_validation.json": "cross-validation",
    "predictions.csv": "scored images",
    "suspects.csv": "suspects",
}


def pool(parts: Sequence[Any]) -> Scored:
    """Results for different images as one, in the order of their `indices`; without rankings."""
    order = np.concatenate([part.indices for part in parts]).argsort()
    paths = [path for part in parts for path in part.paths]
    arrays = {
        field.name: np.concatenate([getattr(part, field.name) for part in parts])[order]
        for field in dataclasses.fields(parts[0])
        if isinstance(getattr(parts[0], field.name), np.ndarray)
    }
    unreadable = dict(sorted(item for part in parts for item in part.unreadable.items()))
    paths = [paths[row] for row in order]
    rows = [(part, row) for part in parts for row in range(len(part))]

    def odds_of(row: int) -> np.ndarray:
        part, own = rows[order[row]]
        return part.odds_of(own)

    return dataclasses.replace(
        parts[0],
        paths=paths,
        unreadable=unreadable,
        rankings={},
        odds=[odds for part in parts for odds in part.odds],
        odds_of=odds_of if all(part.odds_of for part in parts) else None,
        **arrays,
    )


def pool_and_rank(parts: Sequence[Scored]) -> Scored:
    """All ranks must call it, since each holds its own share of the scores."""
    found = pool(parts)
    found.rankings = rank_images(found.odds, len(found))
    return found


def write_results(
    folder: Path,
    found: Scored,
    folds: Sequence[Scored],
    others: Sequence[Scored],
    notes: dict[str, Any],
) -> dict[str, Any]:
    """Writes `FILES`, and returns the content of the first. `found` is `folds` pooled, and
    `others` are only among the suspects."""
    ranked = pool([*folds, *others])
    each, titles = [fold.summary() for fold in folds], dict(found.TITLES)
    scores = {name: [summary[name] for summary in each] for name in (*titles, "loss")}
    mean = {name: float(np.mean(values)) for name, values in scores.items()}
    std = {name: float(np.std(values, ddof=1)) for name, values in scores.items()}
    results = {"num_folds": len(folds), "mean": mean, "std": std, "folds": each}
    task = next(name for name, kind in RESULTS.items() if isinstance(found, kind))
    results |= {"pooled": found.summary() | details(found), "task": task, **notes}
    found.write(folder / "predictions.csv")
    write_probabilities(folder, found)
    write_suspects(folder / "suspects.csv", ranked, ranked.most_disputed())
    write_json(folder / "cross_validation.json", results)

    logger.info(f"\nOver {len(folds)} folds of {len(found):,} images, mean and standard deviation:")
    for name, title in titles.items():
        logger.info(f"  {title:24}{mean[name]:8.2%} +- {std[name]:.2%}")
    logger.info(f"  {'loss':24}{mean['loss']:8.4f} +- {std['loss']:.4f}")
    if ranked.unreadable:
        logger.warning(f"{len(ranked.unreadable):,} images are unreadable, and in neither table.")
    logger.info(f"Wrote {', '.join(FILES)} ({len(ranked):,} images) in {folder}")
    return results
