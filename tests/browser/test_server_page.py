from pathlib import Path

import pytest

from tests.helpers import encode, photo
from tests.runtime.serving import serving

pytestmark = pytest.mark.browser
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def test_choosing_and_dropping_images(page, onnx_file, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_SERVE_TOKEN", "secret")
    row, name = trained.predictions[7], "<img src=x onerror=fail()>.jpg"
    with serving(onnx_file, tmp_path) as (_, url):
        page.goto(url)
        page.set_input_files("#files", row["path"])
        assert "token" in page.inner_text("article .warning")
        page.fill("#token", "secret")
        page.set_input_files("#files", row["path"])
        assert page.inner_text("article .answer") == row["prediction"]
        assert Path(row["path"]).name in page.inner_text("article")
        page.evaluate(DROP, [name, list(encode(photo(32, 32)))])
        assert "Unknown" in page.inner_text("article:first-child .warning")
        assert name in page.inner_text("article:first-child")
        page.evaluate(DROP, ["notes.txt", list(b"text")])
        assert "not an image" in page.inner_text("article:first-child .warning")
