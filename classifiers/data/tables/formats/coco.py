"""COCO-style JSON, with `images`, `annotations` and `categories`, as iNaturalist uses it."""

from collections import Counter
from itertools import islice
from typing import Any

from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import SAMPLE, NoLabels
from classifiers.data.tables.formats.annotations import label_values, require_choice_for_regions
from classifiers.data.tables.formats.records import (
    Record,
    are_records,
    as_cell,
    is_wanted,
    sheet_of_records,
)
from classifiers.data.tables.sheet import Sheet


def is_coco(document: Any) -> bool:
    if not (isinstance(document, dict) and are_records(images := document.get("images"))):
        return False
    return "file_name" in images[0] and ("annotations" in document or "categories" in document)


def read_coco(file: str, document: Record, options: ReadOptions) -> Sheet:
    """A row for each image. `label_column` may name a field of the categories, such as `genus`."""
    images, annotations = document["images"], document.get("annotations")
    if not (are_records(annotations) and "category_id" in annotations[0]):
        raise NoLabels(f"{file} lists images, but has no annotations with a category_id.")
    used = {as_cell(annotation.get("category_id")) for annotation in annotations}
    title, names = _category_names(document.get("categories"), used, options)
    labels: dict[str, set[str]] = {_id(image, "image_id"): set() for image in images}
    if len(labels) < len(images):
        raise NoLabels(f"{file} gives several images the same id. Give each its own.")
    for number, annotation in enumerate(annotations, 1):
        image, category = (as_cell(annotation.get(key)) for key in ("image_id", "category_id"))
        if image not in labels or (names and category not in names):
            field, value = ("category", category) if image in labels else ("image", image)
            raise NoLabels(
                f"{file}: annotation {number} has the {field}_id {value!r}, but no {field} has "
                "that id."
            )
        if name := names.get(category, category):
            labels[image].add(name)
    has_regions = any(each.get("bbox") or each.get("segmentation") for each in annotations)
    if has_regions:
        require_choice_for_regions(file, options)
    # An image with no box shows none of the objects. Otherwise, it has not been labelled.
    label_sets = [own if own or has_regions else None for own in labels.values()]
    values = label_values(file, label_sets, options)
    fields = dict.fromkeys(field for image in islice(images, SAMPLE) for field in image)
    fields_used = [field for field in fields if is_wanted(field, options)]
    records = (
        {"file_name": image.get("file_name"), title: value}
        | {field: image[field] for field in fields_used if field in image and field != title}
        for image, value in zip(images, values)
    )
    return sheet_of_records(file, enumerate(records, 1))


def _id(record: Record, other_field: str) -> str:
    return as_cell(record.get("id", record.get(other_field)))


def _category_names(
    categories: Any, used_ids: set[str], options: ReadOptions
) -> tuple[str, dict[str, str]]:
    """The title of the label column, and the label for each category's id."""
    if not are_records(categories):
        return "label", {}
    by_id = {_id(category, "category_id"): category for category in categories}
    field = options.label_column
    if isinstance(field, str) and field != "name" and any(field in each for each in categories):
        return field, {key: as_cell(category.get(field)) for key, category in by_id.items()}
    names = {key: as_cell(category.get("name")) or key for key, category in by_id.items()}
    # A plant and an animal can have the same name. Roboflow adds an unused parent category.
    parents = {key for key, category in by_id.items() if category.get("supercategory") == "none"}
    counts = Counter(name for key, name in names.items() if key in used_ids or key not in parents)
    distinct = {key: f"{name} ({key})" if counts[name] > 1 else name for key, name in names.items()}
    return "name" if field == "name" else "label", distinct
