"""Loads the C extension, unless it is out of date. setup.py also runs this file, for `digest`."""

import hashlib
import importlib
import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
SOURCES = Path(__file__).with_name("csrc")


def digest(folder: Path = SOURCES) -> str:
    """Returns a hash of the C sources, or "" if there are none, as in an installed wheel."""
    content = b"".join(file.read_bytes() for file in sorted(folder.glob("[!.]*.[ch]")))
    return hashlib.sha256(content).hexdigest()[:16] if content else ""


def load(sources: Path = SOURCES) -> Any:
    """Returns the extension, or None if it is not built or was built from other sources."""
    try:
        module = importlib.import_module("classifiers.data.images._resize")
    except ImportError:  # installed without a compiler
        return None
    if digest(sources) in ("", getattr(module, "SOURCE_DIGEST", None)):
        return module
    logger.warning(
        "The loader's C extension was built from other sources, so it is not used and loading is "
        "slower. To rebuild it, run `make setup` or `pip install --editable .` in the clone."
    )
    return None
