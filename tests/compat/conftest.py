import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.compat import jobs
from tests.compat.releases import RELEASES
from tests.compat.versions import Version, build_release
from tests.helpers import ROOT, Runs, write_photos


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    """This checkout, or the one that CLASSIFIERS_COMPAT_CHECKOUT names."""
    root = Path(os.environ.get("CLASSIFIERS_COMPAT_CHECKOUT", ROOT))
    with contextlib.closing(Version("today", root, tmp_path_factory.mktemp("cache"))) as version:
        yield version


@pytest.fixture(scope="session", params=RELEASES)
def release(request, today, tmp_path_factory):
    root = build_release(request.param, ROOT, tmp_path_factory.mktemp(request.param))
    cache = tmp_path_factory.mktemp("cache")
    with contextlib.closing(Version(request.param, root, cache)) as version:
        assert version.call(jobs.has_extension) == today.call(jobs.has_extension), (
            f"Only one of {root} and {today.root} has its C extension built, so pixels may differ."
        )
        yield version


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """In colour and oblong, so that preprocessing shows, and unsplit, so that the hold-out does."""
    return write_photos(tmp_path_factory.mktemp("photos"), "abcdef", 10, width=200, height=120)


@pytest.fixture
def runs(photos, tmp_path):
    with contextlib.closing(Runs(photos, tmp_path)) as runs:
        yield runs
    shutil.rmtree(tmp_path)  # a run of a large network leaves up to 1 GB
