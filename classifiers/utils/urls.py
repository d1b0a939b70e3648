"""Telling URLs from paths, and comparing either kind."""

import os
import re

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*:{1,2})+//")


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(_URL.match(place))


def normalised(place: str) -> str:
    """`os.path.normpath`, which alone would take a slash from a URL."""
    scheme = match[0] if (match := _URL.match(place)) else ""
    return scheme + os.path.normpath(place[len(scheme) :])


def is_within(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")
