"""`check`: from a dataset to its findings, its page and the corrections that would settle them."""

import itertools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classifiers.api.guest import as_guest, framed
from classifiers.api.tables import as_root
from classifiers.audit import Audit, remedies
from classifiers.audit.check import FAULTS
from classifiers.data.bare_keys import parse_keys
from classifiers.data.sources import ImageDataset
from classifiers.data.sources.opening import scanning_once
from classifiers.device import default_workers
from classifiers.errors import require
from classifiers.files import write_json
from classifiers.logs import log_to_console
from classifiers.outputs import Place, claim, is_ours


@dataclass(frozen=True, repr=False)
class Checked:
    """`findings` is the content of the JSON file. `proposals` is a table of corrections, if any."""

    findings: dict[str, Any]
    summary: str
    page: Path
    proposals: Path | None
    num_proposals: int
    _html: str

    @property
    def faults(self) -> dict[str, int]:
        """How many there are of each finding that wants action. Empty for a sound dataset."""
        return {key: len(self.findings[key]) for key in FAULTS if self.findings[key]}

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str | None:
        return framed(self._html, "Dataset check") if self._html else None


def check_dataset(
    root: Place | Any,
    *,
    json: Place | None = None,
    html: Place | None = None,
    proposals: Place | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Checked:
    """Reads every image, and finds unreadable files, duplicates, leaks and label conflicts.

    Args:
        root: as `fit` takes it.
        json, html, proposals: where the findings, the page and the proposed corrections go.
        overwrite: replace files there that an earlier check did not write.
        keys: the dataset's, such as `label_column=1` or `corrections=FILE`.
    """
    require(workers is None or workers > 0, f"workers must be positive, not {workers}.")
    root, keys = os.fspath(as_root(root)), parse_keys(keys)
    file, page, table = (Path(place) if place else None for place in (json, html, proposals))
    with log_to_console(), scanning_once():
        dataset = ImageDataset(root, "all", **keys)
        page, table = _claim_outputs(dataset, file, page, table, overwrite)
        audit = Audit(root, workers or default_workers(), **keys)
    proposed = remedies.propose(audit)
    if table and (proposed or proposals or table.exists()):  # or it would be out of date
        remedies.write_corrections(table, audit, proposed)
    table = table if proposed else None
    findings = audit.findings | {"corrections": table and str(table.absolute())}
    if file:
        write_json(file, findings)
    audit.write_page(page, table)
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    return Checked(findings, audit.summary(), page, table, len(proposed), text)


check = as_guest(check_dataset)


def _claim_outputs(
    dataset: ImageDataset, json: Path | None, html: Path | None, table: Path | None, overwrite: bool
) -> tuple[Path, Path | None]:
    """Where the page and the corrections go."""
    require(
        not json or (json.name and json.suffix != ".html"),
        "--json needs a file name of its own, such as check.json.",
    )
    page = html or (json or Path("output/check_dataset")).with_suffix(".html")
    if not (html or json) and dataset.surrounds(page):
        page = Path(tempfile.mkdtemp(), page.name)
    outputs = ({json: "check findings"} if json else {}) | {page: "check page"}
    table = table or _table_beside(page, dataset.corrections.file)
    places = [os.path.realpath(file) for file in (page, json, table) if file]
    require(
        len(set(places)) == len(places),
        "Each of --html, --json and --corrections needs a file name of its own.",
    )
    for file in filter(None, [*outputs, table]):
        require(
            not dataset.surrounds(file),
            f"{file} is inside the dataset, which is never changed. Choose another place.",
        )
    claim(outputs, overwrite, dataset.sources(), dataset.catalog.image_files())
    if table:
        advice = (
            f"If it holds your edits, pass it in with corrections={table}. Or name another file "
            "with --corrections, or add --overwrite."
        )
        images = dataset.catalog.image_files()
        claim({table: "corrections"}, overwrite, dataset.sources(), images, advice)
    return page, table


def _table_beside(page: Path, passed_in: str | None) -> Path | None:
    """In a later round, a name that neither the input nor an earlier round's edits have."""
    if page.exists() and not page.is_file():  # such as /dev/null
        return None
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(
        table
        for table in (page.parent / f"{page.stem}_corrections{end}.csv" for end in endings)
        if not (passed_in and table.exists())
        or (is_ours(table, "corrections") and not table.samefile(passed_in))
    )
