"""The limits on what a dataset may hold. docs/limits.md states them for users.

Each lies well above what real datasets need. They exist so that a damaged or hostile file is
refused quickly, instead of using up the machine's memory or time.
"""

from classifiers.utils.errors import UserError

# Tables of labels, lists of images and corrections.
MAX_TABLE_BYTES = 1_000_000_000
MAX_ROWS = 20_000_000  # ImageNet-21k has 14 million images
MAX_COLUMNS = 25_000  # ImageNet-21k has nearly 22,000 classes, and each may be a 0/1 column
MAX_CELLS = 250_000_000  # rows times columns
MAX_LINE_LENGTH = 1_000_000
MAX_CELL_LENGTH = 131_072  # the limit of Python's csv module
MAX_CORRECTIONS = 2_000_000

# JSON. iNaturalist 2021 lists 2.7 million images with 13 values each, in about 1 GB.
MAX_JSON_BYTES = 1_500_000_000
MAX_JSON_VALUES = 50_000_000
MAX_JSON_CONTAINERS = 15_000_000  # objects and lists

# Workbooks. One may unpack to this many times its size, or to the allowance if that is more.
MAX_WORKBOOK_BYTES = 250_000_000  # packed or unpacked
MAX_WORKBOOK_EXPANSION = 50
WORKBOOK_ALLOWANCE_BYTES = 10_000_000
MAX_WORKBOOK_CELLS = 20_000_000

# Classes.
MAX_CLASSES = 1_000_000
MAX_LABEL_FLAGS = 2_000_000_000  # images times classes, where an image can have several labels

# The size of a number to predict. Training has float32, which must hold its square.
MAX_NUMBER = 1e18

# Folders, on disk or in an archive.
MAX_FOLDER_DEPTH = 100
MAX_PATH_LENGTH = 4096

# Single files. The limit on pixels is in runtime/images/general.py.
MAX_IMAGE_BYTES = 4_000_000_000  # of a file on disk
MAX_MEMBER_BYTES = 1_000_000_000  # of an image in a zip archive, a shard or a store
MAX_INFLATION = 200  # of an image in a zip archive, once it exceeds a worker's allowance
MAX_LABEL_FILE_BYTES = 10_000_000  # of a label file or a header in a shard
MAX_DEVKIT_BYTES = 100_000_000  # ImageNet's devkit has under 10 MB
MAX_DEVKIT_FILE_BYTES = 1_000_000  # the devkit's two label files have under 0.3 MB each

# A Parquet file may decode to this many times its size, or to the allowance if that is more.
MAX_PARQUET_EXPANSION = 1000
PARQUET_ALLOWANCE_BYTES = 250_000_000

# Regular expressions. Searching may take a few seconds, and a little more for each path.
MAX_PATTERN_SIZE = 1_000_000  # characters, with its repeats written out
PATTERN_SECONDS = 3.0
PATTERN_SECONDS_PER_PATH = 0.001


class OverLimit(UserError):
    """An input is past one of the limits."""


def check_limit(amount: int, limit: int, subject: str, unit: str, advice: str) -> None:
    """Raises `OverLimit` with a message such as "a.csv has more than 10 rows. Split it."."""
    if amount > limit:
        raise OverLimit(f"{subject} has more than {limit:,} {unit}, which is the limit. {advice}")


def check_classes(source: str, count: int) -> None:
    """Raises `OverLimit` if `source` has too many classes."""
    advice = "Are the labels read from the right column, or the right part of the paths?"
    check_limit(count, MAX_CLASSES, source, "classes", advice)


def check_depth(root: str, folder: str) -> None:
    """Refuses a `folder`, given as a path from `root`, that is nested too deeply."""
    if folder.count("/") >= MAX_FOLDER_DEPTH:
        raise OverLimit(
            f"{root} has folders nested more than {MAX_FOLDER_DEPTH} deep, which is the limit: "
            f"{folder[:40]}... Move the images up, or remove these folders."
        )
