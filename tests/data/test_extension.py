import shutil

import pytest

from classifiers.data.images import extension, render


@pytest.mark.skipif(not render.kernel, reason="installed without a compiler")
def test_an_extension_from_other_sources_is_not_used(tmp_path, caplog, monkeypatch):
    assert extension.load(tmp_path) is render.kernel  # a wheel has no sources
    sources = shutil.copytree(extension.SOURCES, tmp_path / "csrc")
    assert extension.load(sources) is render.kernel and not caplog.text
    with open(sources / "baseline.h", "a") as file:
        file.write("\n")
    assert extension.load(sources) is None and "make setup" in caplog.text
    monkeypatch.delattr(render.kernel, "SOURCE_DIGEST")  # as in builds of earlier releases
    assert extension.load() is None
