"""Stops where a reading depends on the unknown encoding of the names in a zip archive."""

import os
from collections.abc import Callable

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.encodings import WINDOWS_ENCODINGS, ZIP_ENCODINGS
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.utils.errors import UserError


def with_known_names(
    storage: Storage, path: str, options: ReadOptions, read: Callable[[], Catalog]
) -> Catalog:
    """Returns `read()`, unless its classes or its table's paths depend on undecoded names."""
    if not storage.has_undecoded_names():
        return read()
    cause = (
        f"The names in {path} are not UTF-8, and a zip archive does not say which encoding they "
        "have. State the one in which they read rightly, by any of Python's names."
    )
    choices = [{"zip_encoding": name} for name in ZIP_ENCODINGS]
    try:
        catalog = read()
    except limits.OverLimit:
        raise
    except Ambiguous as error:
        if not any("encoding" in keys for keys in error.choices):
            raise
        pairs = [{"zip_encoding": names, "encoding": table} for table, names in WINDOWS_ENCODINGS]
        raise Ambiguous(f"{error}\n{cause}", pairs) from error
    except UserError as error:
        raise Ambiguous(f"{error}\n{cause}", choices) from error
    names = (os.fsdecode(catalog.name(row)) for row in range(len(catalog)))
    doubtful = [name for name in names if not name.isascii()]
    if not all(storage.is_file(os.path.join(catalog.base, name)) for name in doubtful):
        raise Ambiguous(cause, choices)
    if doubtful and not options.encoding:
        if any(not label.isascii() and _is_in_any(label, doubtful) for label in catalog.classes):
            raise Ambiguous(cause, choices)
        catalog.warnings.append(
            f"The names in {path} are not UTF-8, and are shown in code page 437, the default for "
            "zip archives. The classes do not depend on it."
        )
    return catalog


def _is_in_any(label: str, names: list[str]) -> bool:
    return any(label in name for name in names)
