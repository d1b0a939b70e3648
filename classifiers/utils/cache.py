"""Where indexes, digests and copies of remote datasets are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "classifiers")
    return Path(os.environ.get("CLASSIFIERS_CACHE") or usual)
