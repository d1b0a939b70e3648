"""The layout `shards`: uncompressed WebDataset shards that were made by other tools."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TRAIN, Catalog, dev_is_a_split, split_in_name
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.layouts.base import Layout
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.root import DatasetRoot
from classifiers.data.layouts.shard_samples import read_samples
from classifiers.data.storage.pack import OWNER
from classifiers.data.storage.walk import Entries, holds_images, list_folder
from classifiers.data.storage.zip_archive import archive_file
from classifiers.utils.errors import UserError, require
from classifiers.utils.logs import progress_bar


@dataclass
class ShardsLayout(Layout):
    name = "shards"

    shards: dict[str, int]  # the split of each

    @classmethod
    def detect(cls, root: DatasetRoot) -> Iterator[Self]:
        is_stated, (folder, entries) = root.options.layout == cls.name, root.unwrapped
        if shards := _find_shards(root.builder, entries, root.splits, is_stated):
            yield cls(root, shards)
        elif is_stated:
            raise UserError(f"{folder} has no .tar files, which layout=shards reads." + KEY_HINT)

    @classmethod
    def detect_file(cls, root: DatasetRoot) -> Iterator[Self]:
        if root.path.endswith(".tar"):
            yield cls(root, {os.path.basename(root.path): TRAIN})

    def read(self, options: ReadOptions) -> Catalog:
        if archive := archive_file(self.root.path):
            raise UserError(
                f"{archive} holds tar files or a pack, which are not read from a zip. Unpack it."
            )
        _add_shards(self.root.builder, self.shards)
        description = "a WebDataset shard" if self.root.is_file else "WebDataset shards"
        return self.build_catalog(description, options)


def _find_shards(
    builder: ScanBuilder, entries: Entries, splits: dict[int, str], is_stated: bool
) -> dict[str, int]:
    """The split of each shard. Archives beside unpacked images are not shards."""
    shards: dict[str, int] = {}
    for split, folder in splits.items() or [(None, "")]:
        builder.watch(path := os.path.join(builder.base, folder))
        inside = list_folder(builder.storage, path) if folder else entries
        tars = [name for name in inside.others if name.endswith(".tar")]
        unpacked = (
            holds_images(builder.storage, os.path.join(path, name)) for name in inside.folders
        )
        if not is_stated and (len(inside.images) > len(tars) or any(unpacked)):
            return {}
        require(
            tars
            or inside.folders
            or not any(name.endswith((".tar.gz", ".tgz")) for name in inside.others),
            f"{path} holds compressed archives. Unpack them, or gunzip them if they are shards.",
        )
        dev = dev_is_a_split(tars)
        shards |= {os.path.join(folder, n): split or split_in_name(n, dev) or TRAIN for n in tars}
    return shards


def _add_shards(builder: ScanBuilder, shards: dict[str, int]) -> None:
    for name, split in progress_bar(shards.items(), "indexing shards", leave=False, delay=2):
        builder.watch(file := os.path.join(builder.base, name))
        samples = read_samples(file, OWNER)
        number, builder.shards[name] = len(builder.shards), os.path.getsize(file)
        for key, parts in samples.items():
            require(
                "image" in parts and "label" in parts,
                f"{file}: {key} needs an image and a label (.cls, or `label` in .json). "
                "If this is an ordinary archive of images, unpack it.",
            )
            member = parts["image"]
            place = (number, member.offset_data, member.size)
            label = parts["label"]
            if isinstance(label, list) and len(label) != 1 and not builder.multi_label:
                raise Ambiguous(f"{file}: {key} has the labels {label}.", [{"multi_label": True}])
            labels = label if builder.multi_label and isinstance(label, list) else [label]
            builder.add([f"{name}/{member.name}"], list(map(str, labels)), split, place)


def numbers_its_classes(catalog: Catalog) -> bool:
    """Whether the labels are WebDataset's class numbers, in its shards or in a pack of them."""
    is_from_shards = bool(catalog.shards) and b".tar/" in catalog.name(0)
    return is_from_shards and all(name.isdecimal() for name in catalog.classes)
