"""Compares the images that `suggest` picks with random ones, by the accuracy of a head on each."""

import argparse
import itertools

import numpy as np

from classifiers.data import ImageDataset
from classifiers.device import select_device
from classifiers.labelling.features import Extractor
from classifiers.labelling.labelled import Labelled
from classifiers.labelling.picking import in_picking_order, weights_by_doubt


def picked_rows(pool: Labelled, rows: np.ndarray, step: int, rounds: int) -> np.ndarray:
    """Picks among `rows` as `suggest` does, with the dataset's labels as the user's answers."""
    chosen = rows[:0]
    for _ in range(rounds):
        rest, weights = rows[~np.isin(rows, chosen)], None
        if len(chosen):
            probabilities = pool.task.probabilities(pool.fit(chosen)(pool.features[rest]))
            num_classes = len(np.unique(pool.dataset.labels[pool.indices[chosen]]))
            confidences = pool.task.confidence(probabilities)
            weights = weights_by_doubt(confidences, len(chosen) / num_classes)
        order = in_picking_order(pool.features[rest], pool.features[chosen], weights)
        chosen = np.append(chosen, rest[list(itertools.islice(order, step))])
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="a dataset with one label for each image")
    parser.add_argument("--layout", default="auto")
    parser.add_argument("--step", type=int, default=20, help="the labels of a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    extract = Extractor("hf/facebook/dinov2-small", select_device("auto"), None)
    train, val = (ImageDataset(args.root, split, layout=args.layout) for split in ("train", "val"))
    pool = Labelled(train, *extract(train, train.content_digests.argsort()[:1000]))
    indices, features = extract(val, val.content_digests.argsort()[:400])

    def accuracy(rows: np.ndarray) -> float:
        return np.mean(pool.fit(rows)(features).argmax(1).numpy() == val.labels[indices]).item()

    counts, results = [args.step * n for n in range(1, args.rounds + 1)], []
    for seed in range(args.seeds):
        rows = np.random.default_rng(seed).permutation(len(pool.indices))
        rows = rows[: len(rows) * 9 // 10]  # so that the picks differ by seed too
        picked = picked_rows(pool, rows, args.step, args.rounds)
        results.append([list(map(accuracy, (picked[:n], rows[:n], rows[: 2 * n]))) for n in counts])
    print("| labels | picked | random | twice as many random |\n|---|---|---|---|")
    for count, means in zip(counts, np.mean(results, 0)):
        print(f"| {count} |", " | ".join(f"{mean:.1%}" for mean in means), "|")


if __name__ == "__main__":
    main()
