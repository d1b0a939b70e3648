"""Compares one model on a table with blank cells against a model for each column.

DATA is a folder with the coffee leaves of Esgario et al.: `leaf/ID.jpg`, and a dataset.csv with the
columns `id`, `predominant_stress`, `severity` and `split`. A third of each column's training cells
are blanked at random. Further arguments are overrides for every run.
"""

import argparse
import random
import tempfile
from pathlib import Path

import classifiers
from classifiers.utils.files import read_csv, write_csv

STRESS, SEVERITY = "predominant_stress", "severity"
KEYS = {
    STRESS: f"dataloader.train.dataset.label_column={STRESS}",
    SEVERITY: f"dataloader.train.dataset.number_column={SEVERITY}",
}
METRICS = {STRESS: ("accuracy",), SEVERITY: ("mae", "r2")}


def write_table(data: Path, table: Path, columns: list[str], seed: int) -> None:
    """Writes these columns. The seed alone decides which cells are blank."""
    rows, rng = list(read_csv(data / "dataset.csv")), random.Random(seed)
    training = [row for row in rows if row["split"] == "train"]
    for column in KEYS:
        for row in rng.sample(training, len(training) // 3):
            row[column] = ""
    lines = [
        [str(data / "leaf" / f"{row['id']}.jpg"), row["split"], *(row[name] for name in columns)]
        for row in rows
        if any(row[name] for name in columns)
    ]
    with open(table, "w", encoding="utf-8", newline="") as file:
        write_csv(file, ["path", "split", *columns], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", default="fewshot")
    parser.add_argument("--seeds", type=int, default=3, help="how often to draw the blank cells")
    args, overrides = parser.parse_known_args()
    lines = []
    for seed in range(args.seeds):
        for columns in ([STRESS, SEVERITY], [STRESS], [SEVERITY]):
            with tempfile.TemporaryDirectory() as scratch:
                write_table(
                    args.data.resolve(), table := Path(scratch, "labels.csv"), columns, seed
                )
                keys = [*(KEYS[name] for name in columns), f"train.seed={seed}", *overrides]
                scores = classifiers.fit(table, args.recipe, Path(scratch, "run"), keys).metrics
            outputs = scores.get("outputs", {columns[0]: scores})
            shown = (f"{key} {outputs[name][key]:.3f}" for name in columns for key in METRICS[name])
            lines.append(f"seed {seed}, {' and '.join(columns)}: {', '.join(shown)}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
