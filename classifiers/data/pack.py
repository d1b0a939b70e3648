"""Writing a dataset as tar shards in WebDataset's layout, with an index beside them."""

import contextlib
import dataclasses
import io
import logging
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from classifiers.data.images import open_picture
from classifiers.data.images.deep import DeepView
from classifiers.data.images.picture import DeepPicture, turn_upright
from classifiers.data.images.render import scaled
from classifiers.data.sampler import scramble
from classifiers.data.sources import ImageDataset
from classifiers.data.sources.catalog import SPLITS, Catalog
from classifiers.data.sources.index_file import write_index
from classifiers.data.sources.opening import mount_of, name_root, reading_in_stores
from classifiers.data.sources.shard_writer import ShardWriter, label_members
from classifiers.data.sources.shards import INDEX_NAME, STAGING_NAME, pack_files, staging_in
from classifiers.data.sources.store import is_url
from classifiers.data.threaded import map_in_threads
from classifiers.data.upload import EXISTS, INSIDE, StoreTarget
from classifiers.errors import require
from classifiers.files import sync_folder
from classifiers.outputs import claim, has_content, is_ours

logger = logging.getLogger(__name__)
_SUFFIXES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"P6": "ppm", b"RI": "webp"}
_REQUESTS = 32  # at a time, for loose images in a store
_FULL_COLOUR_QUALITY = 95  # from here on, halving the colour's resolution is the larger loss


def pack_dataset(
    source: str,
    target: str,
    short_side: int | None = None,
    raw: bool = False,
    quality: int = 90,
    shard_bytes: int = 1 << 30,
    workers: int = 1,
    overwrite: bool = False,
    **keys: Any,
) -> Catalog:
    """`keys` are those of `ImageDataset`.

    Unreadable images go in as they are, so that the pack counts them as the source does. An image
    that corrections leave out keeps only its row in the index, so that no other changes its split.
    """
    target = name_root(target) if is_url(target) else target
    with reading_in_stores():
        dataset = ImageDataset(source, "all", **keys)
        workers = max(workers, _REQUESTS) if mount_of(dataset.root) else workers
    catalog = dataset.catalog
    if unused := [
        key for key in ("holdout", "folds", "fold", "intensity_range") if keys.get(key) is not None
    ]:
        logger.warning(f"A pack does not hold {' or '.join(unused)}. Give that when you train.")
    output = (StoreTarget if is_url(target) else _FolderTarget)(target, dataset, overwrite)
    # Shuffled within each split, for readers that stream the shards.
    order = np.lexsort((scramble(np.arange(len(dataset))), catalog.splits[dataset.rows])).tolist()
    places, checksums = np.zeros((len(catalog), 3), np.int64), np.zeros(len(catalog), np.uint32)

    def encode(position: int) -> tuple[bytes, str | None]:
        return _encode(dataset, order[position], short_side, raw, quality)

    taken = 0
    with output.staging() as staging:
        with contextlib.closing(ShardWriter(staging, shard_bytes)) as shards:
            encoded = zip(order, map_in_threads(encode, len(order), workers))
            for index, (data, fault) in tqdm(
                encoded, "packing", len(order), leave=False, disable=None, unit=" images"
            ):
                name = os.fsdecode(catalog.name(row := dataset.rows.item(index)))
                if fault:
                    logger.warning(f"Unreadable image {dataset.path(index)}: {fault}")
                suffix = _SUFFIXES.get(data[:2]) or Path(name).suffix[1:].lower() or "img"
                shards.begin_sample("all" if catalog.is_unsplit else SPLITS[catalog.splits[row]])
                if len(shards.sizes) > taken:
                    output.take(shards.sizes)
                    taken = len(shards.sizes)
                for part, content in label_members(dataset, index, name).items():
                    shards.add(f"{row:09d}.{part}", content)
                places[row] = shards.add(f"{row:09d}.{'bad' if fault else suffix}", data)
                checksums[row] = zlib.crc32(data)
        form = "a raw pack" if raw else "a pack"
        packed = dataclasses.replace(
            catalog,
            layout=f"{form} at short side {short_side}" if short_side else form,
            warnings=[],
            watched={},
            chosen={},
            shard_folder="",
            shards=shards.sizes,
            places=places,
            checksums=checksums,
            archive="",
            entries=catalog.entries[:0],
        )
        output.publish(packed)
    return packed


class _FolderTarget:
    """With the methods of `StoreTarget`."""

    def __init__(self, target: str, dataset: ImageDataset, overwrite: bool) -> None:
        self.folder = folder = Path(target).expanduser()
        require(not dataset.surrounds(folder), INSIDE.format(folder))
        is_unfinished = (folder / STAGING_NAME).is_dir() and not (folder / INDEX_NAME).exists()
        # Even an earlier pack takes `overwrite`, since it may be the only copy of its images.
        require(
            not folder.exists()
            or (folder.is_dir() and (overwrite or is_unfinished or not any(folder.iterdir()))),
            EXISTS.format(folder),
        )
        self._old = pack_files(folder)
        inputs = dataset.sources(), dataset.catalog.image_files()
        claim(dict.fromkeys(self._old, "shard"), overwrite, *inputs)

    def staging(self) -> contextlib.AbstractContextManager[Path]:
        return staging_in(self.folder, str(self.folder))

    def take(self, finished: Iterable[str]) -> None:
        """The shards stay where they are until `publish`."""

    def publish(self, packed: Catalog) -> None:
        for file in self._old:  # the index first. Another's shard may only look like a pack's
            if file.name == INDEX_NAME or is_ours(file, "shard") or not has_content(file):
                file.unlink()
        for name in packed.shards:
            os.replace(self.folder / STAGING_NAME / name, self.folder / name)
        sync_folder(self.folder)
        write_index(self.folder / INDEX_NAME, packed)


def _encode(
    dataset: ImageDataset, index: int, short_side: int | None, raw: bool, quality: int
) -> tuple[bytes, str | None]:
    """The bytes to store, and why the image is unreadable if it is."""
    data = b""
    try:
        picture = open_picture(data := dataset.read(index))
        factor = short_side / min(picture.size) if short_side else 1
        if factor >= 1 and not raw:
            return data, None
        if isinstance(picture, DeepPicture):
            return (_shrunk_deep(picture, factor) if factor < 1 else None) or data, None
        pixels = scaled(picture, factor, "bicubic") if factor < 1 else picture.upright()
        colour = "4:4:4" if quality >= _FULL_COLOUR_QUALITY else "4:2:0"
        form = (
            dict(format="PPM") if raw else dict(format="JPEG", quality=quality, subsampling=colour)
        )
        Image.fromarray(pixels).save(stream := io.BytesIO(), **form)
    except OSError as error:
        return data, str(error)
    return stream.getvalue(), None


def _shrunk_deep(picture: DeepPicture, factor: float) -> bytes | None:
    """With its depth, so that any range can still be chosen. None for what Pillow cannot write
    so that it reads alike: colour, transparency, 12 bits, and values that are not finite."""
    view = picture.view
    if view.values.ndim > 2 or view.alpha is not None or not np.isfinite(view.values).all():
        return None
    image = Image.fromarray(turn_upright(view.values, picture.orientation).astype(np.float32))
    size = max(round(image.width * factor), 1), max(round(image.height * factor), 1)
    values = np.asarray(image.resize(size, Image.Resampling.BICUBIC)).clip(*view.span)
    values = (values if view.values.dtype.kind == "f" else values.round()).astype(view.values.dtype)
    if DeepView(values).white != view.white:
        return None
    Image.fromarray(values).save(stream := io.BytesIO(), "PNG" if values.itemsize == 2 else "TIFF")
    return stream.getvalue()
