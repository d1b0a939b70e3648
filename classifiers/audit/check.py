"""Reading every image of a dataset once, and what that shows."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from classifiers.audit.duplicates import SIDE, group_duplicates
from classifiers.data import ImageDataset
from classifiers.data.images import Crop, open_picture
from classifiers.data.images.render import render
from classifiers.data.sources.catalog import SPLITS, TRAIN, VAL
from classifiers.data.threaded import map_in_threads
from classifiers.errors import some_of
from classifiers.pages import thumbnail, write_page

_GROUPS_SHOWN, _IMAGES_SHOWN = 60, 6


class Audit:
    """`findings` is what `--json` writes. An unsplit root is judged with its default hold-out."""

    def __init__(self, root: str, workers: int) -> None:
        self.dataset = dataset = ImageDataset(root, "all")
        catalog = dataset.catalog
        self.splits = (
            catalog.held_out(dataset.holdout) * VAL if catalog.is_unsplit else catalog.splits
        )
        self.sizes = np.zeros((len(dataset), 2), np.int64)
        self._digests = np.zeros(len(dataset), np.uint64)
        thumbnails = np.zeros((len(dataset), 3, SIDE, SIDE), np.uint8)
        examine = functools.partial(self._examine, thumbnails)
        results = map_in_threads(examine, len(dataset), workers)
        progress = tqdm(results, "reading", len(dataset), leave=False, unit=" images")
        self.reasons = {index: reason for index, reason in enumerate(progress) if reason}

        self.groups = group_duplicates(thumbnails, np.flatnonzero(self.sizes[:, 0]))
        del thumbnails, examine  # most of the memory, which the paths need next
        self.leaks = [g for g in self.groups if len(set(self.splits[g] == TRAIN)) > 1]
        self.conflicts = [g for g in self.groups if len(set(dataset.labels[g])) > 1]
        self.findings = self._collect()

    def _examine(self, thumbnails: np.ndarray, index: int) -> str | None:
        """Returns why the image is unreadable, if it is."""
        try:
            picture = open_picture(data := self.dataset.read(index))
            render(picture, Crop((0, 0, *picture.size)), thumbnails[index], oversampling=4)
        except OSError as error:
            return str(error)
        self.sizes[index] = picture.size
        self._digests[index] = int.from_bytes(hashlib.sha256(data).digest()[:8])
        return None

    def _collect(self) -> dict[str, Any]:
        dataset, catalog = self.dataset, self.dataset.catalog
        counts = {
            name: np.bincount(dataset.labels[self.splits == split], minlength=len(dataset.classes))
            for split, name in enumerate(SPLITS)
            if (self.splits == split).any()
        }
        first = next(iter(counts.values()))  # the training images, if there are any
        warnings = catalog.warnings + list(catalog.problems.values())
        if absent := [name for name, count in zip(dataset.classes, first) if not count]:
            warnings.append(f"These classes have no training images: {some_of(absent)}.")
        width, height = self.sizes[self.sizes[:, 0] > 0].T
        sides = {"width": width, "height": height, "short_side": np.minimum(width, height)}
        path = functools.cache(dataset.path)  # one string, however many lists name the image

        def paths(groups: Iterable[list[int]]) -> list[list[str]]:
            return [list(map(path, group)) for group in groups]

        return {
            "root": dataset.root,
            "num_images": len(dataset),
            "splits": {name: int(column.sum()) for name, column in counts.items()},
            "classes": {
                name: {split: int(column[label]) for split, column in counts.items()}
                for label, name in enumerate(dataset.classes)
            },
            "imbalance": float(first.max() / first[first > 0].min()),
            "sizes": {
                name: {
                    "min": int(side.min()),
                    "median": int(np.median(side)),
                    "max": int(side.max()),
                }
                for name, side in sides.items()
                if len(side)
            },
            "warnings": warnings,
            "unreadable": list(map(path, self.reasons)),
            "reasons": {path(index): reason for index, reason in self.reasons.items()},
            "duplicates": paths(self.groups),
            "exact_duplicates": paths(self._identical()),
            "leaks": paths(self.leaks),
            "conflicts": paths(self.conflicts),
        }

    def _identical(self) -> Iterator[list[int]]:
        for group in self.groups:
            alike: dict[int, list[int]] = {}
            for index in group:
                alike.setdefault(self._digests[index], []).append(index)
            yield from (part for part in alike.values() if len(part) > 1)

    def summary(self) -> str:
        found = self.findings
        splits = ", ".join(f"{count:,} {name}" for name, count in found["splits"].items())
        lines = {
            "Dataset": str(self.dataset),
            "Splits": f"{splits} (the hold-out)" if self.dataset.catalog.is_unsplit else splits,
            "Imbalance": f"the largest class is {found['imbalance']:.1f} times the smallest",
        }
        if side := found["sizes"].get("short_side"):
            lines["Sizes"] = "short side {min:,} to {max:,} pixels, median {median:,}".format(
                **side
            )
        exact = len(found["exact_duplicates"])
        lines |= {
            "Unreadable": f"{len(self.reasons):,}",
            "Duplicates": f"{len(self.groups):,} groups ({exact:,} of identical files)",
            "Leaks": f"{len(self.leaks):,} (in training, and in validation or test)",
            "Conflicts": f"{len(self.conflicts):,} (under more than one label)",
        }
        for title, key in (
            ("Unreadable", "unreadable"),
            ("Leaks", "leaks"),
            ("Conflicts", "conflicts"),
        ):
            for item in found[key][:3]:
                example = (
                    f"{item}: {found['reasons'][item]}" if key == "unreadable" else some_of(item, 2)
                )
                lines[title] += (
                    f"\n{'':14}{example.replace(self.dataset.catalog.base + os.sep, '')}"
                )
        notes = [note for note in found["warnings"] if note not in self.dataset.catalog.warnings]
        rows = [f"{title + ':':12}{text}" for title, text in lines.items()]
        return "\n".join([*rows, *(f"warning: {note}" for note in notes)])

    def write_page(self, path: Path) -> None:
        serious = {group[0] for group in self.leaks + self.conflicts}
        others = [group for group in self.groups if group[0] not in serious]
        sections = [
            ("Leaks", "These inflate the validation score. Remove one side of each.", self.leaks),
            ("Label conflicts", "The same picture under different labels.", self.conflicts),
            ("Other duplicates", "Copies within one class, which count more than once.", others),
        ]
        shown = [
            (title, advice, list(map(self._show, groups[:_GROUPS_SHOWN])), len(groups))
            for title, advice, groups in sections
        ]
        largest = int(np.bincount(self.dataset.labels).max())
        values = dict(dataset=self.dataset, found=self.findings, sections=shown, largest=largest)
        write_page(path, "check.html", **values)

    def _show(self, group: list[int]) -> dict[str, Any]:
        dataset = self.dataset
        # One of each split and label comes first: they are why the group is listed.
        telling = {(self.splits[i], dataset.labels[i]): i for i in reversed(group)}.values()
        images = [
            {
                "thumbnail": thumbnail(dataset, index),
                "label": dataset.classes[dataset.labels[index]],
                "split": SPLITS[self.splits[index]],
                "size": "{}×{}".format(*self.sizes[index]),
                "name": os.fsdecode(dataset.catalog.name(index)),
            }
            for index in list(dict.fromkeys([*sorted(telling), *group]))[:_IMAGES_SHOWN]
        ]
        return {"images": images, "more": len(group) - len(images)}
