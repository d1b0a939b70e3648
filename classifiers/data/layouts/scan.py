"""Decides how a root is read, and reads its catalog. docs/labels.md describes the method.

Each layout may propose a reading, and says what that reading leaves unexplained. A reading is used
if it accounts for the images and the label files, or if the user stated its layout. Otherwise the
other readings are tried (`trials.py`), and the error lists those that work.
"""

import dataclasses

from classifiers.data.index.ambiguity import Ambiguous, UnlabelledImages
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.evidence import NotClasses, Reading, Unexplained
from classifiers.data.layouts.registry import layouts_named
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.trials import with_tried_choices
from classifiers.data.layouts.zip_names import with_known_names
from classifiers.data.storage.base import Storage
from classifiers.data.storage.kinds import storage_at
from classifiers.data.tables.formats.unreadable import unreadable_labels
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES
from classifiers.utils.errors import UserError, require

_ARCHIVES = (".zip", ".gz", ".tgz", ".7z", ".rar")
_NO_DATASETS = {
    _ARCHIVES: "is an archive that is not read in place, as a zip of a dataset is. Unpack it, and "
    "give the folder.",
    IMAGE_SUFFIXES: "is one image. Give the folder of the dataset.",
}


def scan(path: str, options: ReadOptions, storage: Storage | None = None) -> Catalog:
    """Lists and labels the images at `path`. By default, the storage follows from the path.

    Raises:
        Ambiguous: if a key must say how to read them. Each of its choices has been tried.
    """

    def try_reading(path: str, options: ReadOptions) -> Reading:
        return _read(DatasetRoot(storage or storage_at(path, options), path, options, True))

    root = None
    try:
        root = DatasetRoot(storage or storage_at(path, options), path, options)
        return root.storage.add_places(_read(root).catalog)
    except Ambiguous as doubt:
        is_folder = root is not None and not root.is_file
        is_open = options.layout == "auto" and is_folder and not options.asks_for_table
        is_open = is_open and not isinstance(doubt, UnlabelledImages)
        rivals = [{"layout": "class_folders"}] if is_open else []
        raise with_tried_choices(doubt, rivals, path, options, try_reading) from None


def _read(root: DatasetRoot) -> Reading:
    """Returns the reading of `root`, or raises `Ambiguous` with untried choices."""
    unexplained: list[Unexplained] = []

    def read_catalog() -> Catalog:
        layout, options = _proposal(root), root.options
        if root.storage.has_undecoded_names() and not layout.has_label_table:
            options = dataclasses.replace(options, encoding=None)  # it was meant for the names
        options.refuse_unused(layout.keys, root.path, layout.name)
        catalog = layout.read(options)
        unexplained.extend(layout.unexplained(catalog))
        if options.layout == "auto" and not options.label_pattern:
            _require_explained(layout, catalog, unexplained)
        catalog.warnings += [str(each) for each in unexplained if each.is_loss]
        return catalog

    return Reading(
        with_known_names(root.storage, root.path, root.options, read_catalog), unexplained
    )


def _proposal(root: DatasetRoot) -> Layout:
    """The reading of the stated layout, or else of the first layout that finds its own files.

    No later layout can win against it, since that one would leave those files unexplained.
    """
    if root.is_file:
        _require_table_or_shard(root.path)
    stated = root.options.layout
    for layout in layouts_named(stated):
        root.start_reading()
        for proposal in layout.detect_file(root) if root.is_file else layout.detect(root):
            return proposal
    if root.is_file:
        raise UserError(f"{root.path} is a file, but layout={stated} reads a folder." + KEY_HINT)
    raise UserError(f"{root.path} does not have layout={stated}." + KEY_HINT)


def _require_table_or_shard(file: str) -> None:
    require(not (advice := unreadable_labels(file)), f"{file} {advice}")
    for suffixes, advice in _NO_DATASETS.items():
        require(not file.lower().endswith(suffixes), f"{file} {advice}")


def _require_explained(layout: Layout, catalog: Catalog, unexplained: list[Unexplained]) -> None:
    if not (doubts := [each for each in unexplained if each.casts_doubt(catalog)]):
        return
    choices = [keys for doubt in doubts for keys in doubt.choices]
    has_no_labels = all(isinstance(doubt, NotClasses) for doubt in doubts)
    if len(catalog.classes) > 1 or layout.has_label_table:
        choices.append({"layout": layout.name})
    error = UnlabelledImages if has_no_labels else Ambiguous
    raise error(" ".join(map(str, doubts)), [*choices, *layout.rivals(catalog)])
