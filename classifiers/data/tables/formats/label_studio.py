"""Label Studio's exports: JSON, with a task for each image, and JSON-MIN, which is flat."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import SAMPLE, NoLabels, is_image_name
from classifiers.data.tables.formats.annotations import label_values, require_choice_for_regions
from classifiers.data.tables.formats.records import (
    Record,
    are_records,
    as_cell,
    is_wanted,
    sheet_of_records,
)
from classifiers.data.tables.sheet import Sheet
from classifiers.utils.errors import some_of

_Answers = dict[str, set[str]]  # one annotation's labels, by the name of each question
_REGION_KINDS = tuple(
    f"{shape}labels" for shape in ("rectangle", "polygon", "ellipse", "keypoint", "brush")
)
_BOOKKEEPING = (
    *("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"),
    *("agreement", "was_cancelled"),
)


@dataclass
class _Task:
    data: Record
    annotations: list[_Answers] = field(default_factory=list)  # without the cancelled ones


def is_label_studio(document: Any) -> bool:
    return are_records(document) and any(
        _is_task(record) or {"annotation_id", "annotator"} <= record.keys()
        for record in document[:SAMPLE]
    )


def _is_task(record: Record) -> bool:
    has_results = record.keys() & {"annotations", "completions", "predictions"}
    return bool(has_results) and isinstance(record.get("data"), dict)


def read_label_studio(file: str, document: list[Record], options: ReadOptions) -> Sheet:
    """A row for each task, and a column for each question. Predictions are never read."""
    with_regions: set[str] = set()
    read_tasks = _full_tasks if any(map(_is_task, document)) else _flat_tasks
    tasks = list(read_tasks(document, with_regions))
    asked = dict.fromkeys(name for task in tasks for each in task.annotations for name in each)
    if not asked:
        raise NoLabels(
            f"{file} is from Label Studio, but none of its annotations has a choice or a label. "
            "Predictions and skipped tasks do not count."
        )
    questions = [name for name in asked if name not in with_regions] or list(asked)
    named = [c for key, c in options.columns() if key in ("label_column", "number_column")]
    if any(column in asked for column in named):
        questions = [str(column) for column in named if column in asked]
    elif len(questions) > 1 and not named and "label" not in questions:
        choices = [{"label_column": question} for question in questions]
        raise Ambiguous(f"{file} has the answers to several questions about each image.", choices)
    if with_regions.intersection(questions):
        require_choice_for_regions(file, options)

    path_field = _path_field(tasks[0].data, options)
    records = [
        {name: v for name, v in task.data.items() if name == path_field or is_wanted(name, options)}
        for task in tasks
    ]
    disputed = set()
    for question in questions:
        answers = [
            {frozenset(each.get(question, ())) for each in task.annotations} for task in tasks
        ]
        disputed |= {number for number, given in enumerate(answers) if len(given) > 1}
        values = label_values(
            file, [given.pop() if len(given) == 1 else None for given in answers], options
        )
        title = "label" if len(questions) == 1 and question not in named else question
        for record, value in zip(records, values):
            record[title] = value
    sheet = sheet_of_records(file, enumerate(records, 1))
    if disputed:
        paths = (as_cell(records[number].get(path_field)) for number in sorted(disputed))
        sheet.warnings.append(
            f"{file}: annotations that disagree give no label, in {len(disputed):,} of "
            f"{len(tasks):,} tasks: {some_of(paths, 3)}."
        )
    return sheet


def _path_field(data: Record, options: ReadOptions) -> str:
    if options.path_column in data:
        return str(options.path_column)
    with_images = (name for name, value in data.items() if is_image_name(as_cell(value)))
    return "image" if "image" in data else next(with_images, next(iter(data), ""))


def _full_tasks(document: list[Record], with_regions: set[str]) -> Iterator[_Task]:
    """Adds the questions that are about regions to `with_regions`."""
    for record in document:
        task = _Task(record["data"])
        annotations = record.get("annotations") or record.get("completions") or []
        done = [
            each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))
        ]
        for annotation in [each for each in done if each.get("ground_truth")] or done:
            answers: _Answers = {}
            for result in annotation.get("result") or []:
                _add_answer(answers, result.get("from_name", ""), result.get("value"), with_regions)
            task.annotations.append(answers)
        yield task


def _flat_tasks(document: list[Record], with_regions: set[str]) -> Iterator[_Task]:
    """As `_full_tasks`, for JSON-MIN, which has a record for each annotation."""
    tasks: dict[str, _Task] = {}
    for number, record in enumerate(document):
        # The task's data comes before `id`, and the answers after it.
        names = list(record)
        end = (names.index("id") if "id" in names else 0) or None
        data = {name: record[name] for name in names[:end] if name not in _BOOKKEEPING}
        task = tasks.setdefault(as_cell(record.get("id", f"#{number}")), _Task(data))
        answers: _Answers = {}
        for name in names[end:]:
            if name in _BOOKKEEPING or is_image_name(as_cell(value := record[name])):
                continue
            for item in value if isinstance(value, list) else [value]:
                answer = item if isinstance(item, dict) else {"choices": [item]}
                _add_answer(answers, name, answer, with_regions)
        if answers and not record.get("was_cancelled"):
            task.annotations.append(answers)
    yield from tasks.values()


def _add_answer(answers: _Answers, question: str, value: Any, with_regions: set[str]) -> None:
    if not isinstance(value, dict):
        return
    labels = [*value.get("choices", ()), *(path[-1] for path in value.get("taxonomy", ()))]
    labels += [value[kind] for kind in ("rating", "number") if kind in value]
    of_regions = [label for kind in _REGION_KINDS for label in value.get(kind, ())]
    if of_regions or value.keys() & {"x", "points", "rle"}:
        with_regions.add(question)
        labels += [*of_regions, *value.get("labels", ())]
    if names := set(map(as_cell, labels)) - {""}:
        answers.setdefault(question, set()).update(names)
