"""What the text of a table's cell can mean: a title, a flag, a number or several labels."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Collection

from classifiers.data.sources.walk import IMAGE_SUFFIXES
from classifiers.errors import UserError

Line = tuple[int, list[str]]  # its number in the file, and its cells

SAMPLE = 200  # rows that decide the format
# Titles as `title_key` gives them; the likeliest first.
PATH_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "fname", "image", "img"),
    *("imagename", "imagefile", "photo", "imageid", "id", "name"),
)
PATH_PLURALS = tuple(f"{title}s" for title in PATH_TITLES)  # too vague to make a header sure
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

_NUMPY_SCALAR = re.compile(rf"\bnp\.(?:(True|False)_|\w+\(({_QUOTED}|[^()]+)\))")


class NoLabels(UserError):
    """The file is not a table of paths and labels at all."""


def is_image_name(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def title_key(title: str) -> str:
    """In lower case, without spaces, punctuation or a remark in parentheses."""
    return re.sub(r"\(.*?\)|[\W_]", "", title[:100].lower())


def is_header(cells: list[str]) -> bool:
    """Whether the cells name both a column of paths and one of labels."""
    keys = set(map(title_key, cells))
    known = keys & set(PATH_TITLES) and keys & set(LABEL_TITLES)
    return bool(known) and not any(map(is_image_name, cells))


def as_flag(cell: str) -> bool | None:
    if NUMBER.fullmatch(cell):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return _FLAGS.get(cell.lower())


def as_mark(cell: str) -> bool | None:
    """As `as_flag`, under a title such as `is_train`, where a letter is enough."""
    return _LETTERS.get(cell.lower(), as_flag(cell))


def is_quoted_list(cell: str) -> bool:
    return cell.startswith(("['", '["', "('", '("', "{'", "[np.")) and as_list(cell) is not None


def as_list(cell: str) -> list[str] | None:
    """The items of a list as Python, NumPy or JSON writes it."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return [] if cell == "set()" else None
    inner = _NUMPY_SCALAR.sub(lambda match: match[1] or match[2], cell[1:-1].strip())
    if not inner.startswith(("'", '"')):
        words = [word.removesuffix(".") for word in inner.replace(",", " ").split()]
        are_values = all(NUMBER.fullmatch(word) or word in ("True", "False") for word in words)
        items = words if are_values else inner.split(",")
        return [item.strip() for item in items] if cell[0] == "[" or not inner else None
    if re.sub(_QUOTED, "", inner).strip(", \n"):
        return None
    return [_unquote(item) for item in re.findall(_QUOTED, inner)]


def _unquote(item: str) -> str:
    if "\\" in item:
        with contextlib.suppress(ValueError, SyntaxError):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1]


def whole_numbers(labels: Collection[str]) -> dict[str, str]:
    """A spreadsheet turns 3 into 3.0. If all are such numbers, the digits of each; else nothing.

    "1,000" and "1.000" may be a thousand, unless the column has three decimals throughout.
    """
    if not all(map(_WHOLE_NUMBER.fullmatch, labels)):
        return {}
    if any(map(_THOUSANDS.fullmatch, labels)):
        has_decimals = all(label[-4:] in (".000", ",000") for label in labels)
        if not has_decimals or all(_THOUSANDS.fullmatch(n) and "," in n for n in labels):
            return {}
    return {label: _as_digits(label) for label in labels}


def _as_digits(number: str) -> str:
    """Leading zeros stay: "007" may be a name."""
    text = unicodedata.normalize("NFKC", number).replace(",", ".")
    return f"{float(text):.15g}" if "E" in text else text.partition(".")[0]
