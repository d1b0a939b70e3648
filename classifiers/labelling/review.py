"""Writes the page on which a run's suspected wrong labels are reviewed."""

from pathlib import Path

from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.labelling.page import Question, write_labelling_page
from classifiers.outputs import claim
from classifiers.runtime.results import LABEL_SEPARATOR
from classifiers.tasks import DEFAULT_TASK, Classification, task_type
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import read_csv
from classifiers.utils.validation import parse_json

_RESULTS = ("eval.json", "cross_validation.json")


def write_review_page(run: Path, count: int, page: Path, overwrite: bool) -> int:
    """Shows the first `count` rows of the run's suspects.csv, and returns how many there were."""
    suspects = run / "suspects.csv"
    files = [run / name for name in _RESULTS if (run / name).is_file()]
    require(
        files and suspects.is_file(),
        f"{run} has no suspects.csv with its scores. Give the folder of a finished run, or of a "
        "cross-validation.",
    )
    results = parse_json(dict[str, object], files[0].read_bytes(), str(files[0]))
    rows = read_csv(suspects)
    results |= results.get("pooled", {})
    kind = task_type(str(results.get("task", DEFAULT_TASK)))
    if not issubclass(kind, Classification):
        raise UserError(
            f"The page reviews classes. For numbers and several outputs, paste rows of {suspects} "
            "into a file of corrections."
        )
    require(
        rows and {"path", "label", "prediction"} <= rows[0].keys(),
        f"{suspects} lists no image with its label and prediction.",
    )
    output = claim({page: "labelling page"}, overwrite, [suspects])[page]
    is_multi_label, known = not kind().predicts_top_class(None), list(results.get("per_class", ()))

    def labels_in(cell: str) -> list[str]:
        names = cell.split(LABEL_SEPARATOR) if is_multi_label and cell not in known else [cell]
        return list(filter(None, names))

    named = (
        name for row in rows for key in ("label", "prediction") for name in labels_in(row[key])
    )
    classes, rows = list(dict.fromkeys([*known, *named])), rows[:count]
    images = LooseImages(row["path"] for row in rows)
    require(len(images) == len(rows), f"Each row of {suspects} must name one image.")
    questions = [
        Question(n, labels_in(row["prediction"]), labels_in(row["label"]))
        for n, row in enumerate(rows)
    ]
    write_labelling_page(output, images, questions, classes, is_multi_label, "corrections.csv")
    return len(rows)
