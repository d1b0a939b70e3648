"""Groups DICOM files by their patient, so that no patient is on both sides of a split.

Only hashes of the identifiers are kept, and no message quotes one.
"""

import contextlib
import dataclasses
import io
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from classifiers.data.datasets.digest_cache import catalog_digests
from classifiers.data.datasets.file_digests import digest_of
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.connected_sets import connected_sets
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.runtime.images import dicom_file
from classifiers.runtime.images.file_names import DICOM_SUFFIXES, IMAGE_SUFFIXES
from classifiers.utils.errors import UserError

PATIENT, STUDY = "PatientID", "StudyInstanceUID"  # also values of `group_column`
_OTHER_SUFFIXES = tuple(os.fsencode(s) for s in IMAGE_SUFFIXES if s not in DICOM_SUFFIXES)
_NAMES_SEARCHED, _FILES_TRIED = 2_000, 16
_PLACEHOLDER = re.compile(
    rb"[\W0_x]*|anon(ym\w*)?|de-?identified|removed|unknown|none|null|n/?a|no_?id", re.IGNORECASE
)
_BLANK = b"\0"  # not empty, since the digest of that would not be cached


def read_with_patients(
    read: Callable[[ReadOptions], Catalog],
    options: ReadOptions,
    root: str,
    storage_of: Callable[[str, Catalog], Storage],
) -> Catalog:
    """Returns `read(options)`, with its DICOM files grouped by patient unless a key says otherwise.

    `group_column` may name the tag `PATIENT` or `STUDY`, if no table has a column of that name.
    """
    if options.group_column not in (None, PATIENT, STUDY):
        return read(options)
    try:
        catalog = read(options)
    except UserError:
        if options.group_column is None:
            raise
        catalog = read(dataclasses.replace(options, group_column=None))
        if not (headers := _Headers(catalog, root, storage_of(root, catalog))).has_dicom():
            raise
        groups = _find_groups(headers, by_study=options.group_column == STUDY)
        chosen = {key: value for key, value in catalog.chosen.items() if key != "group_column"}
        return dataclasses.replace(catalog, groups=groups.hashes, chosen=chosen)
    if options.group_column is None:
        headers = _Headers(catalog, root, storage_of(root, catalog))
        if headers.has_dicom():
            return _with_default_groups(catalog, _find_groups(headers))
    return catalog


class _Headers:
    """Reads tags from the DICOM files of a catalog."""

    def __init__(self, catalog: Catalog, root: str, storage: Storage) -> None:
        self.catalog, self.root, self.storage = catalog, root, storage
        self._reader = storage.image_reader(catalog)

    def candidates(self, rows: range) -> list[int]:
        """Returns the rows whose suffix is not that of another format."""
        return [row for row in rows if not self.catalog.name(row).lower().endswith(_OTHER_SUFFIXES)]

    def has_dicom(self) -> bool:
        """Judges by a sample, so that other datasets open no slower."""
        if len(self.catalog.checksums) and not self.catalog.watched:
            return False  # a pack has the groups of its source
        count = len(self.catalog)
        rows = self.candidates(range(0, count, count // _NAMES_SEARCHED + 1))
        for row in rows[:: len(rows) // _FILES_TRIED + 1]:
            with contextlib.suppress(OSError):  # the loader names an unreadable file
                if self._read(row, PATIENT):
                    return True
        return False

    def hashes(self, keyword: str, rows: np.ndarray) -> np.ndarray:
        """Reads the tag in `rows`, and returns its hash for each row of the catalog.

        The hash is 0 in other rows, and for a file that is not readable DICOM. The hashes are
        cached as the digests of files are.
        """
        hashes = np.zeros(len(self.catalog), np.uint64)
        if len(rows):
            hashes[rows] = catalog_digests(
                dataclasses.replace(self.catalog, digests=hashes[:0]),
                f"{keyword} in {self.root}",
                rows,
                lambda row: self._read(row, keyword),
            )
        return hashes

    def _read(self, row: int, keyword: str) -> bytes:
        """Returns the tag or `_BLANK`, or nothing for a file of another format."""
        catalog = self.catalog
        is_local = catalog.is_loose and not self.storage.is_remote
        try:
            with (
                open(catalog.file(row), "rb")  # only its header is read
                if is_local and os.path.isfile(catalog.file(row))
                else io.BytesIO(self._reader.read(row))
            ) as file:
                if not dicom_file.is_dicom(file.read(dicom_file.SIGNATURE_END)):
                    return b""
                file.seek(0)
                value = dicom_file.raw_value(file, keyword)
        except dicom_file.MissingDecoder as error:
            raise UserError(f"Cannot read {catalog.path(row)}: {error}.") from None
        return _BLANK if _PLACEHOLDER.fullmatch(value) else value


class _Groups(NamedTuple):
    hashes: np.ndarray  # as in `Catalog.groups`. It is empty if no two images share a group
    keyword: str  # the tag that gave them
    num_without_patient: int


def _find_groups(headers: _Headers, by_study: bool = False) -> _Groups:
    """Groups the files by patient, and by study where they have no patient.

    A tag that is the same in all files counts as blank, since anonymising often leaves it so.
    """
    catalog = headers.catalog
    rows = np.array(headers.candidates(range(len(catalog))))
    read = headers.hashes(PATIENT, rows)
    is_dicom, patients = read != 0, np.zeros_like(read) if by_study else _informative(read)
    unknown = np.flatnonzero(is_dicom & (patients == 0))
    groups = patients + _informative(headers.hashes(STUDY, unknown))
    # Any other image is a group of its own, and is held out if it would be without groups.
    is_known = groups != 0
    groups = np.where(is_known, groups, catalog.draws.astype(np.uint64) << np.uint64(32))
    originals = _originals(catalog, is_dicom)
    groups[list(originals)] = groups[list(originals.values())]
    has_repeats = originals or _count(groups[is_known]) < is_known.sum()
    keyword = PATIENT if patients.any() else STUDY
    return _Groups(groups if has_repeats else groups[:0], keyword, len(unknown))


def _originals(catalog: Catalog, is_dicom: np.ndarray) -> dict[int, int]:
    """Maps the row of each converted copy, such as `0.png`, to the row of its `0.dcm`.

    The DICOM file is looked for in the same folder, and then in the same class.
    """

    def keys(row: int) -> list[tuple[int | None, str]]:
        stem = os.fsdecode(catalog.name(row)).lower()
        for suffixes in (IMAGE_SUFFIXES, DICOM_SUFFIXES):  # both, in `0.dcm.png`
            stem = os.path.splitext(stem)[0] if stem.endswith(suffixes) else stem
        return [(None, stem), (catalog.labels.item(row), os.path.basename(stem))]

    if is_dicom.all():
        return {}
    row_of = {key: row for row in np.flatnonzero(is_dicom).tolist() for key in keys(row)}
    others = np.flatnonzero(~is_dicom).tolist()
    return {row: row_of[key] for row in others for key in reversed(keys(row)) if key in row_of}


def _with_default_groups(catalog: Catalog, found: _Groups) -> Catalog:
    """Gives the catalog these groups, merged with any that a table suggested."""
    if found.num_without_patient and not len(catalog.groups):
        message = (
            f"{found.num_without_patient:,} DICOM files have no {PATIENT} that tells patients "
            f"apart, so they are grouped by {STUDY} if that does. If a table or the paths name the "
            f"patients, state group_column or group_pattern.{KEY_HINT}"
        )
        catalog = dataclasses.replace(catalog, warnings=[*catalog.warnings, message])
    if not len(groups := found.hashes):
        return catalog
    if len(catalog.groups):
        merged = _merged(catalog.groups, groups)
        # A column of sites or batches can link nearly all patients. The finer groups are then used.
        if _count(merged) > max(min(_count(groups), _count(catalog.groups)) / 2, 1):
            return dataclasses.replace(catalog, groups=merged)
        if _count(catalog.groups) > _count(groups):
            return catalog
    chosen = catalog.chosen | {"group_column": found.keyword}
    return dataclasses.replace(catalog, groups=groups, chosen=chosen)


def _count(hashes: np.ndarray) -> int:
    return len(np.unique(hashes))


def _informative(hashes: np.ndarray) -> np.ndarray:
    """Sets the hashes of blank tags to 0, and all of them if the others are the same."""
    hashes = np.where(hashes == digest_of(_BLANK), np.uint64(0), hashes)
    return hashes if _count(hashes[hashes != 0]) > 1 else np.zeros_like(hashes)


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Joins the groups that share an image. Each gets the XOR of its hashes in `first`."""
    sets = connected_sets([first, second])
    names = np.zeros(sets.max() + 1, np.uint64)
    np.bitwise_xor.at(names, *np.unique(np.stack([sets.astype(np.uint64), first]), axis=1))
    return names[sets]
