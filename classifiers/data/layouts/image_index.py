"""The images that a table's rows may name, and the ways in which a row may spell a name."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from urllib.parse import unquote

from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.storage.walk import find_images, list_folder
from classifiers.data.tables.cells import is_image_name
from classifiers.utils.errors import require

# Names of folders that say what kind of file they hold, and so are not classes.
IMAGE_FOLDER = re.compile(r"((train|val|valid|test|all|jpeg)[-_ ]?)?(images?|imgs?)", re.I)
TABLE_FOLDER = re.compile(
    r"anno(tations?)?|labels?|meta(data)?|(image_?)?lists?|splits?|csvs?|ground_?truth", re.I
)
DERIVED_FOLDER = re.compile(r"mask|trimap|segment|thumb|preview", re.I)
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
_FEW_NAMESAKES = 32  # more are indexed, as when every study's folder has an `image1.png`


def stem_of(path: str) -> str:
    name = class_name(path.rpartition("/")[2])
    return os.path.splitext(name)[0] if is_image_name(name) else name


def as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The paths of a key that takes one or a list."""
    return () if value is None else (value,) if isinstance(value, str) else value


def spellings(path: str) -> Iterator[str]:
    """Yields `path`, and then the path that it stands for if it is a URL or is escaped like one."""
    yield path
    if "%" in path or "?" in path:
        address, _, query = path.partition("?")
        served = re.search(r"(?:^|&)d=([^&]*)", query)  # Label Studio's local files
        yield unquote(served[1] if served else address)


def _without_shadows(images: list[str]) -> list[str]:
    """Drops the subfolders, such as `masks`, that mostly repeat the names of the images above."""
    stems = {stem_of(name) for name in images if "/" not in name}
    balance: Counter[str] = Counter()
    for name in (name for name in images if stems and "/" in name):
        balance[name.partition("/")[0]] += 1 if stem_of(name) in stems else -1
    return [name for name in images if balance[name.partition("/")[0]] <= 0]


def _parents(name: str) -> list[str]:
    """The folders of a path, from the innermost outwards."""
    return class_name(name).split("/")[-2::-1]


def _index_by_parents(names: list[str]) -> dict[tuple[str, ...], list[str]]:
    """Lists each name under its innermost folder, its two innermost, and so on."""
    index = defaultdict(list)
    for name in names:
        parents = tuple(_parents(name))
        for depth in range(len(parents) + 1):
            index[parents[:depth]].append(name)
    return index


class ImageIndex:
    """The images below a builder's `base`, as far as `image_folder` and `image_suffix` allow.

    The folders are listed on first use, once for all the tables that share the index.
    """

    def __init__(self, builder: ScanBuilder, options: ReadOptions) -> None:
        self._builder = builder
        self.folders = tuple(map(os.path.normpath, as_tuple(options.image_folder)))
        suffix = options.image_suffix
        self._suffix = "." + suffix.lower().removeprefix(".") if suffix else ""
        self._by_parents: dict[tuple[str, str, str], dict[tuple[str, ...], list[str]]] = {}

    def has_suffix(self, name: str) -> bool:
        return name.lower().endswith(self._suffix)

    @functools.cached_property
    def names(self) -> list[str]:
        storage, base = self._builder.storage, self._builder.base
        names = []
        for folder in self.folders or (".", *self._folders_beside()):
            require(
                storage.is_folder(os.path.normpath(os.path.join(base, folder))),
                f"image_folder names {folder}, which is no folder in {base}." + KEY_HINT,
            )
            top = os.path.normpath(os.path.join(base, folder)) if folder != "." else base
            prefix = os.path.join(folder, "").removeprefix(os.path.join(base, ""))
            images = find_images(storage, top, "", self._builder.watch)
            images = _without_shadows(images) if self.folders else images
            names += images if folder == "." else [prefix + name for name in images]
        return list(filter(self.has_suffix, names)) if self._suffix else names

    @property
    def inside(self) -> list[str]:
        """The `names` that lie in the dataset's own folder."""
        return [name for name in self.names if self.folders or not name.startswith("../")]

    def _folders_beside(self) -> list[str]:
        """A root such as `annotations/` may hold masks, while the photos are in `../images/`."""
        parent, name = os.path.split(self._builder.base)
        if not TABLE_FOLDER.fullmatch(name):
            return []
        children = sorted(name for name, _ in self._builder.storage.children(parent or "."))
        return [
            f"../{child}"
            for child in filter(IMAGE_FOLDER.fullmatch, children)
            if self._builder.storage.is_folder(os.path.join(parent, child))
        ]

    @functools.cached_property
    def top_folders(self) -> list[str]:
        return list_folder(self._builder.storage, self._builder.base).folders

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for name in self.names:
            by_stem[stem_of(name)].append(name)
        return by_stem

    @functools.cached_property
    def _by_uploaded_name(self) -> dict[str, list[str]]:
        """An upload replaces the spaces in a file's name, and drops most other punctuation."""
        by_name = defaultdict(list)
        for name in self.names:
            file = class_name(os.path.basename(name)).replace(" ", "_")
            by_name[re.sub(r"[^-\w.]", "", file)].append(name)
        return by_name

    def namesakes(self, path: str, folder: str = "") -> dict[str, int]:
        """The images in `folder` that have the file name or id in `path`, and how many parent
        folders each shares with it. Of very many, only those that share the most are returned."""
        names: list[str] = []
        for spelling in spellings(path):
            if names := self._by_stem.get(stem_of(spelling), []):
                break
        if not names and (upload := _UPLOAD.search(spelling)):  # Label Studio adds a prefix
            spelling = class_name(upload[1])
            names = self._by_uploaded_name.get(spelling) or self._by_stem.get(stem_of(spelling), [])
        *folders, file = class_name(spelling).split("/")
        if len(names) <= _FEW_NAMESAKES:
            return {
                name: len(os.path.commonprefix([_parents(name), folders[::-1]]))
                for name in self._narrow(names, folder, file)
            }
        if (key := (names[0], folder, file)) not in self._by_parents:
            self._by_parents[key] = _index_by_parents(self._narrow(names, folder, file))
        for depth in range(len(folders), -1, -1):
            if names := self._by_parents[key].get(tuple(folders[::-1][:depth]), []):
                break
        return dict.fromkeys(names, depth)

    def _narrow(self, names: list[str], folder: str, file: str) -> list[str]:
        """Keeps the names in `folder`, and of those the ones called `file`, if there are any."""
        if folder and not self.folders:
            names = [name for name in names if name.startswith(f"{folder}/")]
        return [name for name in names if class_name(os.path.basename(name)) == file] or names

    def closest(self, path: str, folder: str = "") -> list[str]:
        """Those of the `namesakes` that share the most folders with `path`."""
        depths = self.namesakes(path, folder)
        deepest = max(depths.values(), default=0)
        return [name for name, depth in depths.items() if depth == deepest]
