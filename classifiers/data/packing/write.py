"""Writes a dataset as a pack: tar shards in WebDataset's layout, and an index beside them."""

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

from classifiers.data.datasets.file_digests import digest_of, read_digests
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.opening import DatasetOpener, name_root
from classifiers.data.images import open_picture
from classifiers.data.images.render import scaled
from classifiers.data.index.catalog import SPLITS, Catalog
from classifiers.data.index.index_file import write_index
from classifiers.data.loading.sampler import scramble
from classifiers.data.loading.threaded import map_in_threads
from classifiers.data.packing.label_files import label_members
from classifiers.data.packing.ownership import files_of_pack, unfinished_shards
from classifiers.data.packing.upload import EXISTS, INSIDE, StoreTarget
from classifiers.data.storage.pack import INDEX_NAME, STAGING_NAME, pack_files, staging_in
from classifiers.data.storage.pack_paths import remember_source_paths, without_source_paths
from classifiers.data.storage.shard_writer import ShardWriter
from classifiers.outputs import Output, claim, set_aside
from classifiers.runtime.images import dicom
from classifiers.runtime.images.deep import DeepView
from classifiers.runtime.images.dicom_file import MissingDecoder, has_dicom_signature
from classifiers.runtime.images.general import missing_decoder
from classifiers.runtime.images.picture import DeepPicture, turn_upright
from classifiers.utils.errors import require
from classifiers.utils.files import explain_write_errors, sync_folder
from classifiers.utils.urls import is_url

logger = logging.getLogger(__name__)
_SUFFIXES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"P6": "ppm", b"RI": "webp"}
_KEYS_OF_TRAINING = ("holdout", "folds", "fold", "keep_copies", "intensity_range")
_REQUESTS = 32  # at a time, for loose images in a store
_FULL_COLOUR_QUALITY = 95  # from this quality on, chroma subsampling would be the main loss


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
    """Packs all splits of a dataset.

    A file that is not a readable image becomes an empty entry, so the pack counts it as the source
    does but does not hold its content. An image that corrections leave out keeps only its row in
    the index, so that no other image changes its split.

    Args:
        source: the root of the dataset.
        target: the folder or URL to write to.
        short_side: shrink larger images so that their short side has this many pixels.
        raw: store uncompressed pixels.
        quality: the JPEG quality of shrunk images.
        shard_bytes: the size at which a new shard is started.
        workers: the number of threads that read and encode.
        overwrite: replace an earlier pack at `target`.
        keys: further arguments of `ImageDataset`.

    Returns:
        The catalog of the pack.

    Raises:
        UserError: if the source cannot be read, or the target may not be written.
    """
    target = name_root(target) if is_url(target) else target
    dataset = ImageDataset(source, "all", opener=DatasetOpener(mount_stores=True), **keys)
    workers = max(workers, _REQUESTS) if dataset.storage.is_remote else workers
    catalog = dataset.catalog
    if unused := [key for key in _KEYS_OF_TRAINING if keys.get(key) is not None]:
        logger.warning(f"A pack does not hold {' or '.join(unused)}. Give that when you train.")
    output = (StoreTarget if is_url(target) else _FolderTarget)(target, dataset, overwrite)
    # Shuffled within each split, for readers that stream the shards.
    order = np.lexsort((scramble(np.arange(len(dataset))), catalog.splits[dataset.rows])).tolist()
    places, checksums = np.zeros((len(catalog), 3), np.int64), np.zeros(len(catalog), np.uint32)

    digests = np.zeros(len(catalog), np.uint64)

    def encode(position: int) -> tuple[bytes, str | None, int]:
        return _encode(dataset, order[position], short_side, raw, quality)

    taken, public = 0, without_source_paths(catalog)
    with output.staging() as staging:
        with contextlib.closing(ShardWriter(staging, shard_bytes)) as shards:
            encoded = zip(order, map_in_threads(encode, len(order), workers))
            for index, (data, fault, digest) in tqdm(
                encoded, "packing", len(order), leave=False, disable=None, unit=" images"
            ):
                name = os.fsdecode(public.name(row := dataset.rows.item(index)))
                if fault:
                    note = "" if data else ". The pack does not hold its content."
                    logger.warning(f"Unreadable image {dataset.path(index)}: {fault}{note}")
                suffix = "dcm" if has_dicom_signature(data) else _SUFFIXES.get(data[:2])
                suffix = suffix or Path(name).suffix[1:].lower() or "img"
                shards.begin_sample("all" if catalog.is_unsplit else SPLITS[catalog.splits[row]])
                if len(shards.sizes) > taken:
                    output.take(shards.sizes)
                    taken = len(shards.sizes)
                for part, content in label_members(dataset, index, name).items():
                    shards.add(f"{row:09d}.{part}", content)
                places[row] = shards.add(f"{row:09d}.{'bad' if fault else suffix}", data)
                checksums[row], digests[row] = zlib.crc32(data), digest
        left_out = np.setdiff1d(np.arange(len(catalog)), dataset.rows)
        digests[left_out] = read_digests(dataset.read_row, left_out)
        form = "a raw pack" if raw else "a pack"
        packed = dataclasses.replace(
            catalog,
            layout=f"{form} at short side {short_side}" if short_side else form,
            warnings=[],
            watched={},
            chosen={},
            label_files=[],
            source_digest="",
            image_form="raw" if raw else "resized" if short_side else "original",
            shard_folder="",
            shards=shards.sizes,
            places=places,
            checksums=checksums,
            digests=catalog.digests if len(catalog.digests) else digests,
            archive="",
            entries=catalog.entries[:0],
        )
        paths = {key: getattr(public, key) for key in ("base", "names", "bounds", "problems")}
        output.publish(dataclasses.replace(packed, **paths))
    remember_source_paths(packed, public)
    return packed


class _FolderTarget:
    """A local folder to which a pack is written. It has the same methods as `StoreTarget`."""

    def __init__(self, target: str, dataset: ImageDataset, overwrite: bool) -> None:
        self.folder = folder = Path(target).expanduser()
        require(not dataset.surrounds(folder), INSIDE.format(folder))
        is_unfinished = (folder / STAGING_NAME).is_dir() and not (folder / INDEX_NAME).exists()
        # Even an earlier pack needs `overwrite`, since it may be the only copy of its images.
        require(
            not folder.exists()
            or (folder.is_dir() and (overwrite or is_unfinished or not any(folder.iterdir()))),
            EXISTS.format(folder),
        )
        sizes = {file.name: file.stat().st_size for file in pack_files(folder) if file.is_file()}
        if is_unfinished:
            self._old_files = unfinished_shards(sizes, self._read_start)
        else:
            self._old_files = files_of_pack(folder / INDEX_NAME, sizes, self._read_start)
        inputs = dataset.sources(), dataset.catalog.image_files()
        claim(dict.fromkeys(pack_files(folder), "pack"), True, *inputs)
        for name in () if overwrite else sizes.keys() - self._old_files:
            raise Output(folder / name, "pack").refusal()

    def _read_start(self, name: str, count: int) -> bytes:
        with explain_write_errors(self.folder / name), open(self.folder / name, "rb") as file:
            return file.read(count)

    def staging(self) -> contextlib.AbstractContextManager[Path]:
        return staging_in(self.folder, str(self.folder))

    def take(self, finished: Iterable[str]) -> None:
        """Does nothing, because the shards stay in the staging folder until `publish`."""

    def publish(self, packed: Catalog) -> None:
        """Replaces any earlier pack. Other files that have a new file's name are set aside."""
        in_the_way = [name for name in (INDEX_NAME, *packed.shards) if name not in self._old_files]
        set_aside(self.folder, [self.folder / name for name in in_the_way])
        for name in (INDEX_NAME, *self._old_files):  # the index first, so that no pack is a mix
            (self.folder / name).unlink(missing_ok=True)
        for name in packed.shards:
            os.replace(self.folder / STAGING_NAME / name, self.folder / name)
        sync_folder(self.folder)
        write_index(self.folder / INDEX_NAME, packed)


def _encode(
    dataset: ImageDataset, index: int, short_side: int | None, raw: bool, quality: int
) -> tuple[bytes, str | None, int]:
    """Returns the bytes to store, the reason if the image is unreadable, and the file's digest."""
    data = b""
    try:
        picture = open_picture(data := dataset.read(index))
        factor = short_side / min(picture.size) if short_side else 1
        if factor >= 1 and not raw:
            return data, None, digest_of(data)
        if isinstance(picture, DeepPicture):
            shrunk = _shrunk_deep(picture, data, factor) if factor < 1 else None
            return shrunk or data, None, digest_of(data)
        pixels = scaled(picture, factor, "bicubic") if factor < 1 else picture.upright()
        colour = "4:4:4" if quality >= _FULL_COLOUR_QUALITY else "4:2:0"
        form = (
            dict(format="PPM") if raw else dict(format="JPEG", quality=quality, subsampling=colour)
        )
        Image.fromarray(pixels).save(stream := io.BytesIO(), **form)
    except OSError as error:
        # A link or a table's row can name any file on this machine, such as a private key.
        data = data if missing_decoder(data) or isinstance(error, MissingDecoder) else b""
        return data, str(error), digest_of(data)
    return stream.getvalue(), None, digest_of(data)


def _shrunk_deep(picture: DeepPicture, data: bytes, factor: float) -> bytes | None:
    """Shrinks an image of more than 8 bits and keeps its depth, so any range can be chosen later.

    Returns None for what Pillow cannot write faithfully: colour, transparency, 12-bit data, and
    values that are not finite.
    """
    view, (width, height) = picture.view, picture.size
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    if isinstance(view, dicom.DicomView):
        return dicom.shrunk(data, size)
    if view.values.ndim > 2 or view.alpha is not None or not np.isfinite(view.values).all():
        return None
    image = Image.fromarray(turn_upright(view.values, picture.orientation).astype(np.float32))
    values = np.asarray(image.resize(size, Image.Resampling.BICUBIC)).clip(*view.span)
    values = (values if view.values.dtype.kind == "f" else values.round()).astype(view.values.dtype)
    if DeepView(values).white != view.white:
        return None
    Image.fromarray(values).save(stream := io.BytesIO(), "PNG" if values.itemsize == 2 else "TIFF")
    return stream.getvalue()
