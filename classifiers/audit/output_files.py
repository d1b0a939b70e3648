"""Chooses and claims the files that a dataset check writes."""

import itertools
import os
import tempfile
from pathlib import Path

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.outputs import Output, claim, is_ours
from classifiers.utils.errors import Spelling, require
from classifiers.utils.files import is_stream


def claim_check_outputs(
    dataset: ImageDataset, json: Path | None, html: Path | None, table: Path | None, overwrite: bool
) -> tuple[Path, Path | None, dict[Path, Output]]:
    """Returns the paths of the page and of the corrections, and the `Output` for each path."""
    require(
        not json or (json.name and json.suffix != ".html"),
        lambda say: f"{say.json} needs a file name of its own, such as check.json.",
    )
    page = html or (json or Path("output/check_dataset")).with_suffix(".html")
    if not (html or json) and dataset.surrounds(page):
        page = Path(tempfile.mkdtemp(), page.name)
    kinds = ({json: "check findings"} if json else {}) | {page: "check page"}
    table = table or _table_beside(page, dataset.corrections.file)
    places = [os.path.realpath(file) for file in (page, json, table) if file]
    require(
        len(set(places)) == len(places),
        lambda say: f"Each of {say.html}, {say.json} and {say.proposals} needs a file name of its "
        "own.",
    )
    for file in filter(None, [*kinds, table]):
        require(
            not dataset.surrounds(file),
            f"{file} is inside the dataset, which is never changed. Choose another place.",
        )
    outputs = claim(kinds, overwrite, dataset.sources(), dataset.catalog.image_files())
    if table:

        def advice(say: Spelling) -> str:
            return (
                f"If it holds your edits, pass it in with corrections={table}. Or name another "
                f"file with {say.proposals}, or add {say.overwrite}."
            )

        images = dataset.catalog.image_files()
        outputs |= claim({table: "corrections"}, overwrite, dataset.sources(), images, advice)
    return page, table, outputs


def _table_beside(page: Path, passed_in: str | None) -> Path | None:
    """Names the table of corrections, so that it replaces neither the input nor an edited table."""
    if is_stream(page):  # such as /dev/null
        return None
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(
        table
        for table in (page.parent / f"{page.stem}_corrections{end}.csv" for end in endings)
        if not (passed_in and table.exists())
        or (is_ours(table, "corrections") and not table.samefile(passed_in))
    )
