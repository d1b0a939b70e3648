"""A check's findings for people: the summary and the page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from classifiers.data.sources.catalog import SPLITS
from classifiers.data.sources.options import format_keys
from classifiers.errors import some_of
from classifiers.pages import thumbnail, write_page

if TYPE_CHECKING:
    from classifiers.audit.check import Audit

_EXAMPLES, _GROUPS_SHOWN, _IMAGES_SHOWN = 3, 60, 6
INDENT = 13  # of the summary's second column


def summarize(audit: Audit) -> str:
    found, dataset, catalog = audit.findings, audit.dataset, audit.dataset.catalog
    splits = ", ".join(f"{count:,} {name}" for name, count in found["splits"].items())
    if dataset.partition.divides(catalog):
        splits += f" ({dataset.partition.describe(catalog)})"
    lines = {
        "Dataset": str(dataset),
        "Read as": format_keys(catalog.chosen),
        "Splits": splits,
        "Imbalance": f"the largest class is {found['imbalance']:.1f} times the smallest",
    }
    if side := found["sizes"].get("short_side"):
        lines["Sizes"] = "short side {min:,} to {max:,} pixels, median {median:,}".format(**side)

    def listing(key: str, meaning: str = "") -> str:
        examples = [
            f"{item}: {found['reasons'][item]}" if key == "unreadable" else some_of(item, 2)
            for item in found[key][:_EXAMPLES]
        ]
        examples = [example.replace(catalog.base + os.sep, "") for example in examples]
        if (more := len(found[key]) - _EXAMPLES) > 0:
            examples.append(f"... and {more:,} more")
        return f"\n{'':{INDENT + 2}}".join([f"{len(found[key]):,}{meaning}", *examples])

    exact = len(found["exact_duplicates"])
    lines |= {
        "Unreadable": listing("unreadable"),
        "Duplicates": f"{len(audit.groups):,} groups ({exact:,} of identical files)",
        "Leaks": listing("leaks", " (in training, and in validation or test)"),
        "Conflicts": listing("conflicts", " (under more than one label)"),
    }
    if len(catalog.groups):
        meaning = f" of {found['num_groups']:,} groups (in training, and in validation or test)"
        lines["Divided"] = listing("divided_groups", meaning)
    notes = [note for note in found["warnings"] if note not in catalog.warnings]
    rows = [f"{title + ':':{INDENT}}{text}" for title, text in lines.items() if text]
    return "\n".join([*rows, *(f"warning: {note}" for note in notes)])


def write_check_page(path: Path, audit: Audit, corrections: Path | None) -> None:
    serious = {group[0] for group in audit.leaks + audit.conflicts}
    others = [group for group in audit.groups if group[0] not in serious]
    divided = "The dataset's own split has these on both sides. Folds keep each group whole."
    sections = [
        ("Leaks", "These inflate the validation score. Leave out one side of each.", audit.leaks),
        ("Label conflicts", "The same picture under different labels.", audit.conflicts),
        ("Divided groups", divided, audit.divided),
        ("Other duplicates", "Copies within one class, which count more than once.", others),
    ]
    shown = [
        (title, advice, [_show(audit, group) for group in groups[:_GROUPS_SHOWN]], len(groups))
        for title, advice, groups in sections
    ]
    found = audit.findings
    largest = max(1, *(sum(counts.values()) for counts in found["classes"].values()))
    values = dict(dataset=audit.dataset, found=found, sections=shown, largest=largest)
    write_page(path, "check.html", **values, corrections=corrections)


def _show(audit: Audit, group: list[int]) -> dict[str, Any]:
    # One of each split and label comes first: they are why the group is listed.
    of_splits = {audit.splits[i]: i for i in reversed(group)}.values()
    of_labels = {(audit.splits[i], audit.labels[i]): i for i in reversed(group)}.values()
    chosen = list(dict.fromkeys([*of_splits, *sorted(of_labels), *group]))[:_IMAGES_SHOWN]
    images = [
        {
            "thumbnail": thumbnail(audit.dataset, index),
            "label": "; ".join(audit.dataset.catalog.class_names(audit.labels[index]))
            or "no label",
            "split": SPLITS[audit.splits[index]],
            "size": "{}×{}".format(*audit.sizes[index]),
            "name": audit.name(index),
        }
        for index in sorted(chosen, key=lambda index: (audit.splits[index], index))
    ]
    return {"images": images, "more": len(group) - len(images)}
