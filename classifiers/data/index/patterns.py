"""Searching paths with a user's regular expression, within a time limit.

Python's `re` cannot be stopped, and a pattern such as `(a+)+b` can keep it busy for years. The
`regex` package reads the same syntax, and takes a timeout.
"""

import math
import re
import time

import regex

from classifiers.data import limits
from classifiers.data.index.names import class_name
from classifiers.utils.errors import UserError

_LEAST_COUNT = re.compile(r"\{(\d{1,12})")
_REPEATED_GROUP = re.compile(r"\)\s*(?:\+|\{(\d{1,12}))")


class PathPattern:
    """The value of a key such as `label_pattern`.

    All searches share one time limit, which grows with each path. So a pattern is stopped whether
    it never ends on one path or is very slow on all of them.

    Attributes:
        groups: the number of groups in the pattern.
    """

    def __init__(self, key: str, pattern: str) -> None:
        self._name = f"{key} {pattern}"
        try:
            re.compile(pattern)  # the syntax is Python's, without the additions of `regex`
            limits.check_limit(
                _written_out_size(pattern),
                limits.MAX_PATTERN_SIZE,
                self._name,
                "characters once its repeats are written out",
                "Use smaller counts, and fewer repeats inside repeats.",
            )
            self._regex = regex.compile(class_name(pattern), regex.VERSION0)
        except (re.error, regex.error, TypeError, OverflowError, RecursionError) as error:
            raise UserError(f"{self._name} is not a regular expression: {error}.") from error
        self.groups: int = self._regex.groups
        self._seconds_left = limits.PATTERN_SECONDS

    def find(self, path: str) -> str | None:
        """The text of the first group, or of the whole match if there is no group.

        Returns None if the pattern does not match, and "" if it matches without that group.
        """
        timeout = max(self._seconds_left, 0) + limits.PATTERN_SECONDS_PER_PATH
        start = time.process_time()
        try:
            match = self._regex.search(class_name(path), timeout=timeout, concurrent=False)
        except (TimeoutError, MemoryError) as error:
            raise limits.OverLimit(
                f"{self._name} takes too long, and was stopped at the path {path[:200]!r}. The "
                "usual cause is a repeat inside a repeat, as in (a+)+. Write it with one repeat."
            ) from error
        # Time that is saved on some paths is not all kept for a later one.
        self._seconds_left = min(timeout - (time.process_time() - start), limits.PATTERN_SECONDS)
        return (match[min(self.groups, 1)] or "") if match else None


def _written_out_size(pattern: str) -> int:
    """An upper estimate. `regex` compiles a copy for each repeat that must occur."""
    size = len(pattern) + sum(map(int, _LEAST_COUNT.findall(pattern)))
    return size * math.prod(int(count or 1) + 1 for count in _REPEATED_GROUP.findall(pattern))
