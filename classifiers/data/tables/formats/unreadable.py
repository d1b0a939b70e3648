"""Files that may hold labels in a format that is not read, and what to do about each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from classifiers.data.index.catalog import split_in_name

_TO_CSV = "write a CSV file with the columns `path` and `label`"
_ADVICE = {
    (".xml",): "is XML, as CVAT and Pascal VOC write it, which is not read. From CVAT, export "
    f"the format `ImageNet`. Otherwise, {_TO_CSV}.",
    (".xls", ".xlsb", ".ods", ".numbers"): "is a kind of spreadsheet that is not read. Save it "
    "as .xlsx or CSV.",
    (".npz", ".npy"): f"holds NumPy arrays, which are not read. Load it with numpy.load, save any "
    f"images in it as files, and {_TO_CSV}.",
    (".mat",): "is a MATLAB file, which is not read. Load it with scipy.io.loadmat, and "
    f"{_TO_CSV}.",
    (".h5", ".hdf5", ".hdf"): "is an HDF5 file, which is not read. Load it with h5py, save any "
    f"images in it as files, and {_TO_CSV}.",
    (".pkl", ".pickle", ".p", ".joblib", ".pt", ".pth"): "is a pickle, which is never opened, "
    f"since that can run any code. If you trust it, load it yourself, and {_TO_CSV}.",
    (".tfrecord", ".tfrecords", ".tfrec", ".rec", ".mdb"): "holds records for another framework, "
    f"which are not read. Save its images as files, and {_TO_CSV}.",
    (".db", ".sqlite", ".sqlite3"): f"is a database, which is not read. From its table, {_TO_CSV}.",
    (".feather", ".arrow", ".arff", ".rds", ".rdata", ".dta", ".sav"): "is a kind of table that "
    f"is not read. Load it with the program that wrote it, and {_TO_CSV}.",
    (".yaml", ".yml"): f"is YAML, which is not read. If it labels the images, {_TO_CSV}.",
    (".csv.gz", ".tsv.gz", ".json.gz", ".jsonl.gz", ".json.tar.gz", ".csv.zip", ".json.zip"): "is "
    "a compressed table. Unpack it.",
}
_LABEL_WORD = re.compile(
    r"label|anno|ground.?truth|(?<![a-z])(gt|y)(?![a-z])|target|metadata", re.IGNORECASE
)
_OFTEN_OTHER_THINGS = (".yaml", ".yml", ".pt", ".pth")  # such as settings and weights


def unreadable_labels(name: str) -> str | None:
    """What a file is and what to do, as the end of a sentence. None for any other format."""
    lower = name.lower()
    return next((advice for suffixes, advice in _ADVICE.items() if lower.endswith(suffixes)), None)


def looks_like_labels(name: str) -> bool:
    """Whether a file is in a format that is not read, and has a name that suggests labels."""
    name = os.path.basename(name)
    if not unreadable_labels(name):
        return False
    names_a_split = split_in_name(name) is not None and not name.lower().endswith(
        _OFTEN_OTHER_THINGS
    )
    return names_a_split or bool(_LABEL_WORD.search(name))


def describe_unreadable(paths: Iterable[str]) -> list[str]:
    """A sentence for each format among `paths` that is not read. It names the first such file."""
    by_advice = defaultdict(list)
    for path in paths:
        if advice := unreadable_labels(path):
            by_advice[advice].append(path)
    return [
        f"{first}{f' (with {len(others):,} more like it)' if others else ''} {advice}"
        for advice, (first, *others) in by_advice.items()
    ]
