"""`check` finds the faults in a dataset, shows them on a page and proposes corrections."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classifiers.api.isolation import isolated
from classifiers.api.notebook import as_iframe
from classifiers.api.tables import as_root
from classifiers.audit import Audit, remedies, views
from classifiers.audit.check import FAULTS
from classifiers.audit.no_labels import open_for_check
from classifiers.audit.output_files import claim_check_outputs
from classifiers.data.command_line_keys import parse_keys
from classifiers.device import default_workers
from classifiers.outputs import Place
from classifiers.utils.errors import require
from classifiers.utils.files import is_stream, write_json
from classifiers.utils.logs import log_to_console


@dataclass(frozen=True, repr=False)
class Checked:
    """The result of `check`.

    Attributes:
        findings: the content of the JSON file.
        summary: the text that the command prints.
        page: the HTML page with thumbnails.
        proposals: the table of proposed corrections, or None if there are none.
    """

    findings: dict[str, Any]
    summary: str
    page: Path
    proposals: Path | None
    num_proposals: int
    _html: str

    @property
    def faults(self) -> dict[str, int]:
        """The count of each kind of finding that needs action. It is empty for a sound dataset."""
        return {key: len(self.findings[key]) for key in FAULTS if self.findings[key]}

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str | None:
        return as_iframe(self._html, "Dataset check") if self._html else None


def check_dataset(
    root: Place | Any,
    *,
    json: Place | None = None,
    html: Place | None = None,
    proposals: Place | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    no_labels: bool = False,
    **keys: Any,
) -> Checked:
    """Reads every image, and finds unreadable files, duplicates, leaks and label conflicts.

    Args:
        root: a dataset, in any form that `fit` takes, or a folder of images without labels.
        json, html, proposals: the files for the findings, the page and the proposed corrections.
        workers: how many images are read at a time. The default is the number of cores.
        overwrite: replace files there that an earlier check did not write, or that were edited.
        no_labels: check every image below `root`, and ignore whatever looks like labels.
        keys: options of the dataset, such as `label_column=1` or `corrections=FILE`.

    Returns:
        The findings, their summary and the paths of the written files.

    Raises:
        UserError: if the dataset cannot be opened, or an output file is in the way.
    """
    require(workers is None or workers > 0, f"workers must be positive, not {workers}.")
    root, keys = os.fspath(as_root(root)), parse_keys(keys)
    file, page, table = (Path(place) if place else None for place in (json, html, proposals))
    with log_to_console():
        dataset = open_for_check(root, no_labels, keys)
        page, table, outputs = claim_check_outputs(dataset, file, page, table, overwrite)
        audit = Audit(dataset, workers or default_workers())
    proposed = remedies.propose(audit) if audit.has_labels else {}
    if table and (proposed or proposals or table.exists()):  # an old table must not stay
        remedies.write_corrections(outputs[table], audit, proposed)
    table = table if proposed else None
    findings = audit.findings | {"corrections": table and str(table.absolute())}
    if file:
        write_json(outputs[file], findings)
    views.write_check_page(outputs[page], audit, table)
    text = page.read_text("utf-8", "replace") if not is_stream(page) else ""
    return Checked(findings, views.summarize(audit), page, table, len(proposed), text)


check = isolated(check_dataset)
