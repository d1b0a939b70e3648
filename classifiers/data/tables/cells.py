"""What the text of a table's cell can mean: a title, a flag, a number or several labels."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.read_options import KEY_HINT
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES
from classifiers.utils.errors import UserError

Line = tuple[int, list[str]]  # its number in the file, and its cells
Labels = tuple[str, ...]

SAMPLE = 200  # rows that decide the format
MAX_CHOICES = 8  # columns that a refusal offers as the label. Each costs a scan
# Titles as `title_key` gives them; the likeliest first.
PATH_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "fname", "image", "img"),
    *("imagename", "imagefile", "photo", "imageid", "id", "name"),
)
PATH_PLURALS = tuple(f"{title}s" for title in PATH_TITLES)  # too vague to make a header sure
ROUND_TITLES = ("path", "label", "suggestion")  # of a table that `classifiers suggest` began
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "species", "breed"),
    *("target", "classid", "labelid", "predictionstring"),
)
NO_LABEL = re.compile(r"|n/a|nan|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_LETTERS = {"t": True, "y": True, "f": False, "n": False}
_WHOLE_NUMBER = re.compile(r"-?\d+([.,]0+)?|\d[.,]\d+E\+0\d")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_ITEMS = re.compile(rf"(?:[, \n]*+(?:{_QUOTED}))*+[, \n]*")
_NUMPY_SCALAR = re.compile(rf"\bnp\.(?:(True|False)_|\w+\(({_QUOTED}|[^()]+)\))")
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*(\[.*\])\s*\}""", re.DOTALL)
_RECORD = re.compile(rf"\[?\s*\{{\s*(?:{_QUOTED})\s*:")


class RowLabels(NamedTuple):
    """What the label cells of a row say. `Row` describes the fields."""

    labels: Labels | None
    fault: str = ""
    cells: tuple[str, ...] = ()
    unknown: Labels = ()


class NoLabels(UserError):
    """The file is not a table of paths and labels, so another layout may read the dataset.

    Attributes:
        reason: the message without `KEY_HINT`, for use within another message.
    """

    def __init__(self, reason: str, suggests_key: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.suggests_key = reason, suggests_key

    def __str__(self) -> str:
        return self.reason + KEY_HINT if self.suggests_key else self.reason


class UnclearLabels(NoLabels, Ambiguous):
    """A key must say which column holds the labels, if the file is a table of labels at all."""

    def __init__(self, reason: str, choices: Iterable[Mapping[str, Any]]) -> None:
        super().__init__(reason)
        self.choices = [dict(keys) for keys in choices]


def reason_of(error: UserError) -> str:
    """Why a table was rejected, for use within another message."""
    return error.reason if isinstance(error, NoLabels) else str(error)


def is_image_name(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def title_key(title: str) -> str:
    """Normalises a title: lower case, with no spaces, punctuation or remark in parentheses."""
    return re.sub(r"\(.*?\)|[\W_]", "", title[:100].lower())


def is_header(cells: list[str]) -> bool:
    """Whether the cells name both a column of paths and one of labels."""
    keys = set(map(title_key, cells))
    has_both = keys & set(PATH_TITLES) and keys & set(LABEL_TITLES)
    return bool(has_both) and not any(map(is_image_name, cells))


def as_flag(cell: str) -> bool | None:
    if NUMBER.fullmatch(cell):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return _FLAGS.get(cell.lower())


def is_blank(cell: str) -> bool:
    return cell.lower() in ("", "nan")


def is_unknown(cell: str) -> bool:
    """Whether a cell among numbers, or among 0s and 1s, says that the value is not known."""
    return cell.lower() in ("", "nan", "n/a", "#n/a", "na", "n.a.", "<na>", "null")


def is_minus_one(cell: str) -> bool:
    return cell[:2] == "-1" and bool(as_flag(cell[1:]))


def is_sign_or_flag(cell: str) -> bool:
    """Whether a cell fits a yes/no column. There, -1 may mean "no" or "uncertain"."""
    return as_flag(cell) is not None or is_minus_one(cell)


def as_mark(cell: str) -> bool | None:
    """Like `as_flag`, but also accepts t, f, y and n. It is for columns such as `is_train`."""
    return _LETTERS.get(cell.lower(), as_flag(cell))


def is_choices(cell: str) -> bool:
    """Whether a cell is `{"choices": ["cat", "dog"]}`, as Label Studio writes several labels."""
    return bool(_CHOICES.fullmatch(cell)) and as_list(cell) is not None


def is_record(cell: str) -> bool:
    """Whether a cell holds JSON objects, such as boxes, and not the names of classes."""
    return bool(_RECORD.match(cell)) and not is_choices(cell)


def is_quoted_list(cell: str) -> bool:
    starts = ("['", '["', "('", '("', "{'", "[np.")
    return (cell.startswith(starts) and as_list(cell) is not None) or is_choices(cell)


def as_list(cell: str) -> list[str] | None:
    """The items of a list as Python, NumPy, JSON or Label Studio writes it."""
    if match := _CHOICES.fullmatch(cell):
        cell = match[1]
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return [] if cell == "set()" else None
    inner = _NUMPY_SCALAR.sub(lambda match: match[1] or match[2], cell[1:-1].strip())
    if not inner.startswith(("'", '"')):
        words = [word.removesuffix(".") for word in inner.replace(",", " ").split()]
        are_values = all(NUMBER.fullmatch(word) or word in ("True", "False") for word in words)
        items = words if are_values else inner.split(",")
        return [item.strip() for item in items] if cell[0] == "[" or not inner else None
    if not _QUOTED_ITEMS.fullmatch(inner):
        return None
    return [_unquote(item) for item in re.findall(_QUOTED, inner)]


def without_brackets(cell: str) -> str:
    """Removes the brackets around a tuple, or around an array as SQL writes it."""
    return cell[1:-1] if re.fullmatch(r"\([^()]*\)|\{[^{}]*\}", cell) else cell


def _unquote(item: str) -> str:
    if "\\" in item:
        with contextlib.suppress(ValueError, SyntaxError):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1]


def whole_numbers(labels: Collection[str]) -> dict[str, str]:
    """Undoes a spreadsheet's turning 3 into 3.0, if all the labels are such numbers.

    Returns each label's plain digits, or an empty dict. "1,000" and "1.000" may mean a thousand, so
    they count only if the whole column has three decimals.
    """
    if not all(map(_WHOLE_NUMBER.fullmatch, labels)):
        return {}
    if any(map(_THOUSANDS.fullmatch, labels)):
        has_decimals = all(label[-4:] in (".000", ",000") for label in labels)
        if not has_decimals or all(_THOUSANDS.fullmatch(n) and "," in n for n in labels):
            return {}
    return {label: _as_digits(label) for label in labels}


def _as_digits(number: str) -> str:
    """Drops the decimals. Leading zeros stay, since "007" may be a name."""
    text = unicodedata.normalize("NFKC", number).replace(",", ".")
    return f"{float(text):.15g}" if "E" in text else text.partition(".")[0]
