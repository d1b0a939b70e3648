"""Presents an audit's findings as a text summary and as an HTML page."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.audit.check import Audit
from classifiers.audit.label_counts import describe_column
from classifiers.data.datasets.corrections import label_cell
from classifiers.data.index.catalog import SPLITS
from classifiers.data.index.read_options import format_keys
from classifiers.data.loading.threaded import map_in_threads
from classifiers.reporting.html import thumbnail, write_page
from classifiers.utils.errors import some_of
from classifiers.utils.files import Place

_EXAMPLES, _GROUPS_SHOWN, _IMAGES_SHOWN = 3, 60, 6
# The page's samples: at most so many classes, images in all, and images of one class.
_CLASSES_SAMPLED, _SAMPLES, _SAMPLES_OF_CLASS = 200, 600, 8
_SAMPLES_WITHOUT_LABELS = 48
_NEED_LABELS = ("Read as", "Splits", "Imbalance", "Leaks", "Conflicts", "Divided")
INDENT = 13  # of the summary's second column


def summarize(audit: Audit) -> str:
    """Returns the summary that `classifiers check` prints."""
    findings, dataset, catalog = audit.findings, audit.dataset, audit.dataset.catalog
    splits = ", ".join(f"{count:,} {name}" for name, count in findings["splits"].items())
    if dataset.partition.divides(catalog):
        splits += f" ({dataset.partition.describe(catalog)})"
    lines = {
        "Dataset": _describe_dataset(audit),
        "Read as": format_keys(catalog.chosen),
        "Splits": splits,
        "Columns": f"\n{'':{INDENT}}".join(map(": ".join, _describe_columns(audit).items())),
    }
    if count := findings.get("num_unknown_labels"):
        lines["Unknown"] = f"{count:,} labels, which count in no loss and no score"
    if findings["imbalance"]:
        lines["Imbalance"] = f"the largest class is {findings['imbalance']:.1f} times the smallest"
    if side := findings["sizes"].get("short_side"):
        lines["Sizes"] = "short side {min:,} to {max:,} pixels, median {median:,}".format(**side)

    def listing(key: str, meaning: str = "") -> str:
        examples = [
            f"{item}: {findings['reasons'][item]}" if key == "unreadable" else some_of(item, 2)
            for item in findings[key][:_EXAMPLES]
        ]
        examples = [example.replace(catalog.base + os.sep, "") for example in examples]
        if (more := len(findings[key]) - _EXAMPLES) > 0:
            examples.append(f"... and {more:,} more")
        return f"\n{'':{INDENT + 2}}".join([f"{len(findings[key]):,}{meaning}", *examples])

    exact = len(findings["exact_duplicates"])
    count = sum(map(audit.crosses_training, audit.similar))
    crossing = f", {count:,} of them both in and outside training" if count else ""
    lines |= {
        "Unreadable": listing("unreadable"),
        "Duplicates": f"{len(audit.groups):,} groups ({exact:,} of identical files)",
        "Similar": f"{len(audit.similar):,} groups (alike, but different in detail){crossing}",
        "Leaks": listing("leaks", " (in training, and in validation or test)"),
        "Conflicts": listing("conflicts", " (under more than one label)"),
    }
    if len(catalog.groups):
        meaning = f" of {findings['num_groups']:,} groups (in training, and in validation or test)"
        lines["Divided"] = listing("divided_groups", meaning)
    if not audit.has_labels:
        lines = {title: text for title, text in lines.items() if title not in _NEED_LABELS}
    notes = [note for note in findings["warnings"] if note not in catalog.warnings]
    rows = [f"{title + ':':{INDENT}}{text}" for title, text in lines.items() if text]
    return "\n".join([*rows, *(f"warning: {note}" for note in notes)])


def _describe_columns(audit: Audit) -> dict[str, str]:
    columns = audit.findings.get("columns", {})
    return {name: describe_column(column) for name, column in columns.items()}


def _describe_dataset(audit: Audit) -> str:
    dataset = audit.dataset
    without_labels = f"{len(dataset):,} images without labels from {dataset.root}"
    return str(dataset) if audit.has_labels else without_labels


def write_check_page(path: Place, audit: Audit, corrections: Path | None) -> None:
    """Writes the HTML page. `corrections` is the file of proposed corrections to mention."""
    serious = {group[0] for group in audit.leaks + audit.conflicts}
    others = [group for group in audit.groups if group[0] not in serious]
    divided = "The dataset's own split has these on both sides. Folds keep each group whole."
    sections = [
        ("Leaks", "These inflate the validation score. Leave out one side of each.", audit.leaks),
        ("Label conflicts", "The same picture under different labels.", audit.conflicts),
        ("Divided groups", divided, audit.divided),
        ("Other duplicates", "Copies within one class, which count more than once.", others),
    ]
    if not audit.has_labels:
        sections = [("Duplicates", "Files that show the same picture.", others)]
    similar = (
        "These look alike but differ in detail, so they do not count as copies. If they are "
        "repeated shots of one object, keep them in one split."
    )
    crossing_first = sorted(audit.similar, key=audit.crosses_training, reverse=True)

    def section(title: str, advice: str, groups: list[list[int]]) -> dict[str, Any]:
        shown = [_describe_group(audit, group) for group in groups[:_GROUPS_SHOWN]]
        return {"title": title, "advice": advice, "groups": shown, "total": len(groups)}

    findings = audit.findings
    largest = max([1, *(sum(counts.values()) for counts in findings["classes"].values())])
    write_page(
        path,
        "check.html",
        dataset=_describe_dataset(audit),
        has_labels=audit.has_labels,
        findings=findings,
        columns=_describe_columns(audit),
        sections=[section(*parts) for parts in sections],
        similar=section("Similar images", similar, crossing_first),
        largest=largest,
        samples=_samples(audit),
        corrections=corrections,
    )


def _samples(audit: Audit) -> list[dict[str, Any]]:
    """Returns a few readable images of each class, or of all images if there are no labels.

    The classes of a dataset with very many are sampled too, so that the page stays small.
    """
    is_readable = audit.sizes[:, 0] > 0
    chosen: dict[str, list[int]] = {}
    if not audit.has_labels:
        chosen[""] = _spread(np.flatnonzero(is_readable), _SAMPLES_WITHOUT_LABELS)
    rows = _spread(np.arange(len(audit.counts.names)), _CLASSES_SAMPLED)
    for row in rows:
        members = np.flatnonzero(audit.counts.members(row) & is_readable)
        count = min(_SAMPLES_OF_CLASS, _SAMPLES // len(rows))
        chosen[audit.counts.names[row]] = _spread(members, count)
    indices = sorted(set().union(*chosen.values()))
    described = map_in_threads(
        lambda n: _describe_image(audit, indices[n]), len(indices), audit.workers
    )
    images = dict(zip(indices, described))
    return [
        {"name": name, "images": [images[index] for index in members]}
        for name, members in chosen.items()
        if members
    ]


def _spread(values: np.ndarray, count: int) -> list[int]:
    """Up to `count` of the values, evenly spaced, since neighbouring files are often alike."""
    count = min(count, len(values))
    return values[np.arange(count) * len(values) // max(count, 1)].tolist()


def _describe_group(audit: Audit, group: list[int]) -> dict[str, Any]:
    """Returns the thumbnails and captions for one group of images on the page."""
    # Prefer one image of each split and label, since they show why the group is listed.
    of_splits = {audit.splits[i]: i for i in reversed(group)}.values()
    of_labels = {(audit.splits[i], audit.labels[i]): i for i in reversed(group)}.values()
    chosen = list(dict.fromkeys([*of_splits, *sorted(of_labels), *group]))[:_IMAGES_SHOWN]
    chosen.sort(key=lambda index: (audit.splits[index], index))
    images = [_describe_image(audit, index) for index in chosen]
    return {"images": images, "more": len(group) - len(images)}


def _describe_image(audit: Audit, index: int) -> dict[str, str]:
    catalog, label = audit.dataset.catalog, audit.labels[index]
    if "columns" in audit.findings:
        text = label_cell(catalog, label).replace(";", "; ")
    else:
        text = "; ".join(catalog.class_names(label))
    return {
        "thumbnail": thumbnail(audit.dataset, index),
        "label": text or "no label",
        "split": SPLITS[audit.splits[index]],
        "size": "{}×{}".format(*audit.sizes[index]),
        "name": audit.name(index),
    }
