"""Applies `label_map` to a finished catalog, whatever layout it came from."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from classifiers.data.index.catalog import LEFT_OUT, Catalog, fingerprint_of_rows
from classifiers.data.index.label_map import LabelMap
from classifiers.utils.errors import UserError, require, some_of, suggestion

_ROW_ARRAYS = ("splits", "draws", "places", "checksums", "groups", "entries", "digests")


def relabel(catalog: Catalog, label_map: LabelMap | None) -> Catalog:
    """Returns the catalog with its labels renamed, and without the images whose label is unknown.

    A catalog that already has this map applied is returned as it is. That is so for a table, whose
    rows are mapped as they are read, and for a pack that was made with the same map.
    """
    if not label_map:
        return catalog
    if catalog.source_labels and label_map.matching(catalog.source_labels) == catalog.label_map:
        return catalog
    if catalog.targets:
        return _with_unused_map(catalog, label_map)
    applied = label_map.matching(catalog.classes)
    relabelled = _relabelled(catalog, label_map) if applied else catalog
    return dataclasses.replace(relabelled, label_map=applied, source_labels=catalog.classes)


def _with_unused_map(catalog: Catalog, label_map: LabelMap) -> Catalog:
    """Only a table can apply a map to several columns, so it must not match any in a pack."""
    labels = set(catalog.classes)
    for target, column in zip(catalog.targets, catalog.values.T):
        cells = target.classes or list(map(repr, np.unique(column[~np.isnan(column)]).tolist()))
        labels.update(key for cell in cells if (key := label_map.key_in(target.name, cell)))
    require(
        not label_map.matching(labels),
        f"label_map cannot change the pack of {catalog.base}, which has numbers, several outputs "
        "or unknown labels. Give the key to `classifiers pack`, and pack the table again.",
    )
    return dataclasses.replace(catalog, label_map={}, source_labels=catalog.classes)


def _relabelled(catalog: Catalog, label_map: LabelMap) -> Catalog:
    """The rows come in the order that a table with the new labels would give."""
    classes = list(label_map.rename_all(catalog.classes))
    require(classes, f"label_map drops every label of {catalog.base}.")
    num_labels = len(catalog.label_sets or catalog.classes)
    renamed = [label_map.rename_all(catalog.class_names(label)) for label in range(num_labels)]
    is_multi_label = catalog.label_sets is not None
    distinct = sorted({names for names in renamed if names or is_multi_label})
    number = {names: index for index, names in enumerate(distinct)}
    # The last entry is for the corrected label `LEFT_OUT`, which is -1.
    new_label = np.array([*(number.get(names, LEFT_OUT) for names in renamed), LEFT_OUT], np.int32)
    labels, final_labels = new_label[catalog.labels], new_label[catalog.final_labels]
    labels = np.where(labels == LEFT_OUT, final_labels, labels)  # a pack may have corrected it

    rows = np.array(sorted(np.flatnonzero(labels != LEFT_OUT).tolist(), key=catalog.name), np.int64)
    require(len(rows), f"label_map leaves no image of {catalog.base}.")
    rows = rows[np.lexsort((labels[rows], catalog.splits[rows]))]
    image_names = list(map(catalog.name, rows.tolist()))
    names = np.frombuffer(b"".join(image_names), np.uint8)
    pairs = catalog.splits[rows].astype(np.int64) * len(distinct) + labels[rows]
    codes, sizes = np.unique(pairs, return_counts=True)
    keys = [
        (split, distinct[label] if is_multi_label else classes[label])
        for split, label in (divmod(code, len(distinct)) for code in codes.tolist())
    ]
    arrays: dict[str, Any] = {
        name: values[rows] for name in _ROW_ARRAYS if len(values := getattr(catalog, name))
    }
    position = {name: index for index, name in enumerate(classes)}
    sets = [[position[name] for name in label_set] for label_set in distinct]
    dropped = [name for name in catalog.classes if label_map.rename(name) is None]
    if is_multi_label:
        emptied = [n for n, old in enumerate(catalog.label_sets or ()) if old and not renamed[n]]
        count = int(np.isin(catalog.labels, emptied).sum())
    else:
        count = len(catalog) - len(rows)
    return dataclasses.replace(
        catalog,
        classes=classes,
        fingerprint=fingerprint_of_rows(keys, sizes.tolist(), names),
        names=names,
        bounds=np.fromiter(accumulate(map(len, image_names), initial=0), np.int64),
        labels=labels[rows],
        corrected=final_labels[rows] if len(catalog.corrected) else catalog.corrected,
        label_sets=sets if is_multi_label else None,
        warnings=catalog.warnings + dropped_notice(catalog.base, dropped, count, is_multi_label),
        **arrays,
    )


def dropped_notice(place: str, labels: Sequence[str], count: int, are_kept: bool) -> list[str]:
    """Says what became of the `count` images that had only dropped labels, if there are any."""
    outcome = "kept as negative examples" if are_kept else "left out"
    line = (
        f"{place}: label_map drops {some_of(map(repr, labels))}. Images that then have no label "
        f"are {outcome}: {count:,}."
    )
    return [line] if count else []


def require_keys_match(catalog: Catalog, label_map: LabelMap | None, root: str) -> None:
    """Raises `UserError` if a key of the map matches no label, since it is probably misspelt."""
    for key in label_map or ():
        if key not in catalog.label_map:
            labels = catalog.source_labels
            same_letters = [label for label in labels if label.casefold() == key.casefold()]
            hint = suggestion(key, same_letters, 0) or suggestion(key, labels, 0.3)
            raise UserError(
                f"label_map names {key!r}, but {root} has no such label. Its labels are "
                f"{some_of(map(repr, labels), 10)}.{hint}"
            )
