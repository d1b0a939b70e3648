"""Writes the offline page on which images are labelled, or their labels are reviewed."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from classifiers.data import ImageSource
from classifiers.reporting.html import thumbnail, write_page
from classifiers.utils.files import Place

MAX_IMAGES = 2000  # the page holds a copy of each
_IMAGE_SIDE = 448


class Question(NamedTuple):
    """One image on the page.

    Attributes:
        position: its index in the source.
        suggestion: the suggested labels, or None if there is no suggestion.
        current: the labels that it has now, in a review.
    """

    position: int
    suggestion: Sequence[str] | None
    current: Sequence[str] | None = None


def write_labelling_page(
    path: Place,
    source: ImageSource,
    questions: Sequence[Question],
    classes: Sequence[str],
    is_multi_label: bool,
    file_name: str,
) -> None:
    """`file_name` is the name under which the page saves its table."""
    items = [
        {"path": source.path(index), "suggestion": suggestion, "current": current}
        for index, suggestion, current in questions
    ]
    is_review = any(question.current is not None for question in questions)
    # The browser keeps the answers under this key, so writing the same page again loses nothing.
    identity = sorted([item["path"], item["current"] or []] for item in items)
    key = hashlib.sha256(json.dumps([is_review, identity]).encode()).hexdigest()
    for item, question in zip(items, questions):
        item["image"] = thumbnail(source, question.position, _IMAGE_SIDE)
    settings = {"key": key, "file": file_name, "review": is_review, "multi": is_multi_label}
    write_page(path, "labelling.html", data=settings | {"classes": list(classes), "items": items})
