"""Finding the file that a row of a table means."""

import os
import unicodedata
from collections import defaultdict
from statistics import median_low

from classifiers.data.labels import class_name
from classifiers.data.sources import storage
from classifiers.data.sources.catalog import TRAIN, CatalogBuilder, dev_is_a_split, split_in_name
from classifiers.data.sources.cells import NoLabels, is_image_name
from classifiers.data.sources.table import Labels, Row, Table
from classifiers.data.sources.walk import find_images, list_folder
from classifiers.errors import require, some_of

_SAMPLE = 60


def split_of_path(name: str, labels: Labels | None, dev: bool = False) -> int | None:
    """The split that a path's top folder names, unless that folder is the image's class."""
    top, slash, _ = name.partition("/")
    return split_in_name(top, dev) if slash and class_name(top) not in (labels or ()) else None


def _stem(path: str) -> str:
    name = class_name(os.path.basename(path))
    return os.path.splitext(name)[0] if is_image_name(name) else name


class Locator:
    """Paths are taken as written if most of them exist so. Otherwise they may lack their folders or
    come from another machine, and each is looked up by its end among all images below the table.
    """

    def __init__(self, builder: CatalogBuilder, table: Table, folder: str = "") -> None:
        self.builder, self.table, self.folder = builder, table, folder  # the table's, from the base
        self._listings: dict[str, dict[str, str]] = {}
        self._by_stem: dict[str, list[str]] | None = None
        rows = [row for row in table.rows if row.path]
        sample = rows[:: max(1, len(rows) // _SAMPLE)]
        for self._start in (folder, os.path.join(folder, "..")):
            if 2 * sum(map(self.exists, sample)) > len(sample):
                return

        self._by_stem = defaultdict(list)
        self._dev = dev_is_a_split(folders := list_folder(builder.base).folders)
        self._split_folders = {split_in_name(name, self._dev) for name in folders}
        for name in find_images(builder.base, folder, builder.watch):
            self._by_stem[_stem(name)].append(name)
        # What tells namesakes apart in the sample must hold for every row. Otherwise a row whose
        # file is missing would take its namesake from another class or split.
        self._depth = 0
        depths = [max(found.values()) for row in sample if (found := self._namesakes(row))]
        self._depth = median_low(depths or [0])
        unclear = [(row, names) for row in sample if len(names := self._best(row)) > 1]
        self._by_label = any(
            0 < len(self._in_class(row, names)) < len(names) for row, names in unclear
        )
        self._by_split = any(
            0 < len(self._in_split(row, names)) < len(names) for row, names in unclear
        )
        if 2 * sum(map(self.exists, sample)) <= len(sample):
            lost = next((row for row in sample if not self.exists(row)), table.rows[0])
            raise NoLabels(
                f"{table.file}, line {lost.line}: there is no image {lost.path!r}, nor for most "
                f"other rows. Paths must be absolute, or name images below "
                f"{os.path.dirname(table.file)}. If another column holds them, state it, as in "
                "path_column=1."
            )

    def exists(self, row: Row) -> bool:
        name = self.find(row)
        return name is not None and storage.is_file(os.path.join(self.builder.base, name))

    def find(self, row: Row) -> str | None:
        """The image's name in the catalog. A path with a suffix gets one even if it is missing,
        and is then reported as unreadable."""
        if self._by_stem is None:
            return self._as_written(row.path)
        names = self._best(row)
        names = self._in_class(row, names) if self._by_label else names
        names = self._in_split(row, names) if self._by_split else names
        if len(names) > 1:  # namesakes that the sample did not show
            names = self._in_class(row, names) or names
            names = self._in_split(row, names) or names
        require(
            len(names) <= 1,
            f"{self.table.file}, line {row.line}: {row.path!r} could be {some_of(names, 3)}. "
            "Write the folder in each path.",
        )
        return (
            names[0] if names else os.path.normpath(row.path) if is_image_name(row.path) else None
        )

    def _as_written(self, path: str) -> str | None:
        base = self.builder.base
        # Relative where it can be: the hold-out goes by the name, and must survive a move.
        name = os.path.normpath(os.path.join(self._start, path)).removeprefix(
            os.path.join(base, "")
        )
        if not name.isascii():
            forms = (name, class_name(name), unicodedata.normalize("NFD", name))
            name = next((n for n in forms if storage.exists(os.path.join(base, n))), name)
        if is_image_name(name):
            return name
        folder, stem = os.path.split(name)
        if folder not in self._listings:
            self.builder.watch(place := os.path.join(base, folder))
            images = list_folder(place).images if storage.is_folder(place) else []
            listing = self._listings[folder] = {_stem(image): image for image in images}
            if twin := next((image for image in images if listing[_stem(image)] != image), None):
                self.table.warnings.append(
                    f"{self.table.file}: a path with no suffix means {listing[_stem(twin)]}, not "
                    f"{twin}, in {place}. Write the suffixes, or move such files away."
                )
        found = self._listings[folder].get(class_name(stem))
        return os.path.join(folder, found) if found else None

    def _namesakes(self, row: Row) -> dict[str, int]:
        """The images of that name, each with how many of its nearest folders the row repeats."""
        names = (self._by_stem or {}).get(_stem(row.path), [])
        *folders, file = class_name(row.path).split("/")
        names = [name for name in names if class_name(os.path.basename(name)) == file] or names
        owns = (class_name(name).split("/")[-2::-1] for name in names)
        return {n: len(os.path.commonprefix([own, folders[::-1]])) for n, own in zip(names, owns)}

    def _best(self, row: Row) -> list[str]:
        found = self._namesakes(row)
        needed = max([*found.values(), min(self._depth, row.path.count("/"))])
        return [name for name, depth in found.items() if depth == needed]

    def _in_class(self, row: Row, names: list[str]) -> list[str]:
        labels = set(row.labels or ())
        return [name for name in names if labels & set(class_name(name).split("/")[:-1])]

    def _in_split(self, row: Row, names: list[str]) -> list[str]:
        """A row with no split means the training image: the others are the unlabelled ones."""
        wanted = (self.table.split if row.split is None else row.split) or TRAIN
        wanted = wanted if wanted in self._split_folders else TRAIN
        return [name for name in names if split_of_path(name, row.labels, self._dev) == wanted]
