"""The example notebook, in a real kernel."""

import os

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT

EXAMPLE = ROOT / "examples/quickstart.ipynb"


def test_it_stores_no_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(EXAMPLE, 4).cells)


@pytest.mark.hub
def test_it_goes_from_a_folder_to_an_export(tmp_path):
    notebook, shown = nbformat.read(EXAMPLE, 4), []

    class Client(NotebookClient):
        def process_message(self, msg, cell, cell_index):
            shown.append(msg["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(msg, cell, cell_index)

    client = Client(notebook, timeout=600)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    client.execute(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    _, check, fit, predict, export = (c.outputs for c in notebook.cells if c.cell_type == "code")
    assert "<iframe" in check[-1].data["text/html"]
    assert "Confusion" in fit[-1].data["text/html"]
    assert any(text.startswith("features") and "%|" in text for text in shown)
    assert "one/1.png: one (" in "".join(output.text for output in predict)
    assert "Checked with ONNX Runtime" in export[-1].data["text/plain"]
    assert (tmp_path / "model.onnx").is_file()
    assert "Warning" not in "".join(output.get("text", "") for output in [*check, *fit, *export])
