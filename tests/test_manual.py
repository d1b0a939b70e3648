"""The manual's Python runs. tests/runtime runs its example of the runtime."""

import re
import sqlite3
from contextlib import closing

from tests.helpers import ROOT, write


def python_in(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    )


def test_an_own_config_with_a_network_a_source_and_a_hook(run, digits, tmp_path):
    run.config = write(tmp_path / "own.py", python_in("configs.md") + python_in("architecture.md"))
    run.runs.data = tmp_path / "digits.db"
    rows = [
        (str(file.relative_to(digits)), *file.parts[-3:-1], file.read_bytes())
        for file in digits.glob("*/*/*.jpg")
    ]
    with closing(sqlite3.connect(run.runs.data)) as database, database:
        database.execute("CREATE TABLE images (name PRIMARY KEY, split, label, data)")
        database.executemany("INSERT INTO images VALUES (?, ?, ?, ?)", rows)
    run.train("train.max_iter=20", "dataloader.image_size=16")
    assert run.metrics[-1]["weight_norm"] > 0 and run.predictions[0]["path"] == "val/0/0049.jpg"


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
