"""Finds the keys with which a root is read as an earlier release read it for a stored run.

Those releases guessed where today's code refuses or decides otherwise, and did not record their
guesses. They did record the fingerprint of the result, which tells when the right keys are found.
"""

from collections import deque
from typing import Any

from classifiers.checkpoint import migrations
from classifiers.checkpoint.contents import DatasetRecord
from classifiers.data.datasets.image_dataset import READING_KEYS, read_options
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import Catalog
from classifiers.utils.errors import UserError

Keys = dict[str, Any]
_MAX_ATTEMPTS = 60


def earlier_keys(root: str, stated: Keys, record: DatasetRecord, opener: DatasetOpener) -> Keys:
    """Returns the keys to add to `stated`, so that `root` gives the catalog that `record` has.

    It returns no keys if none are needed, or if none help because the data is not the same.
    """
    if record.catalog is None or "label_map" in stated:  # those releases had no such key
        return {}
    recorded = {key: value for key, value in (record.keys or {}).items() if key in READING_KEYS}
    starts = [{}, recorded, *(recorded | layout for layout in migrations.OLD_LAYOUTS)]
    candidates = deque((keys, True) for keys in starts)  # and whether guesses may be added to them
    tried: list[Keys] = []
    while candidates and len(tried) < _MAX_ATTEMPTS:
        keys, may_guess = candidates.popleft()
        keys = {key: value for key, value in keys.items() if key not in stated}
        if keys in tried:
            continue
        tried.append(keys)
        try:
            catalog = opener.open_catalog(root, False, read_options(**keys, **stated))
        except UserError as error:
            catalog = None
            candidates.extendleft((keys | choice, may_guess) for choice in _choices(error)[::-1])
        if catalog and catalog.fingerprint == record.catalog:
            return keys | ({"label_map": catalog.label_map} if "label_map" in keys else {})
        if may_guess:
            # Lists of splits were ignored whatever else was guessed, so that guess takes another.
            has_splits = catalog is not None and bool(catalog.splits.any())
            candidates.extend(
                (guess | keys, has_splits and "split_column" in guess)
                for guess in _old_guesses(catalog)
            )
    return {}


def _choices(error: UserError) -> list[Keys]:
    """The choices of an ambiguous dataset. A remote one has them in the error's cause."""
    errors = [each for each in (error, error.__cause__) if isinstance(each, Ambiguous)]
    return [keys for each in errors[:1] for keys in each.choices if "root" not in keys]


def _old_guesses(catalog: Catalog | None) -> list[Keys]:
    """The guesses that could change a reading, or lift a refusal. Each costs a scan to try."""
    guesses: list[Keys] = []
    if (
        catalog is None
        or "label_column" in catalog.chosen
        or catalog.label_files
        or catalog.targets
    ):
        guesses += migrations.OLD_TABLE_GUESSES
    if catalog is None or catalog.label_sets is not None:
        guesses.append(migrations.OLD_MULTI_LABEL_GUESS)
    if catalog is None or catalog.archive:
        guesses.append(migrations.OLD_ZIP_GUESS)
    return guesses
