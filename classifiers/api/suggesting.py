"""`suggest` picks the images to label next."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifiers.api.isolation import isolated
from classifiers.data.command_line_keys import parse_keys
from classifiers.data.index.names import class_name
from classifiers.labelling.page import MAX_IMAGES
from classifiers.labelling.suggest import Suggested, SuggestOptions, suggest_images
from classifiers.outputs import Place
from classifiers.utils.errors import require
from classifiers.utils.logs import log_to_console, only_on_console


def suggest_next(
    folder: Place,
    labelled: Place | Sequence[Place] | None = None,
    classes: Sequence[str] | str | None = None,
    count: int = 30,
    output: Place = "next.csv",
    *,
    network: str = "hf/facebook/dinov2-small",
    sample: int = 3000,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **keys: Any,
) -> Suggested:
    """Picks the images whose labels would teach the most, and writes a table and a page for them.

    Args:
        folder: the images, in a folder, a zip archive or a pack. Any labels there are ignored.
        labelled: the labels so far: a folder of earlier rounds' tables, a list of tables, or any
            dataset of classes.
        classes: their names, from which the first guesses are made while there are no labels.
        count: how many images to pick.
        output: the CSV file to write. The page goes beside it.
        network: the pretrained network whose features are compared.
        sample: the most images to pick among. Each passes through the network once.
        seed: chooses that sample.
        device: the device to run on, such as `cpu` or `cuda`. `auto` chooses one.
        overwrite: replace a table that has been edited, or other files that are in the way.
        keys: options of the labelled dataset, such as `label_column=1`.

    Returns:
        The two files, the picked images, and how the score has grown with the labels.

    Raises:
        UserError: for a mistake in the arguments or the data, or if no image is left to label.
    """
    roots = [labelled] if isinstance(labelled, str | os.PathLike) else list(labelled or ())
    names = classes.split(",") if isinstance(classes, str) else map(str, classes or ())
    require(0 < count <= MAX_IMAGES, f"The count must be from 1 to {MAX_IMAGES:,}, not {count}.")
    require(sample > 0 and seed >= 0, "The sample must be positive, and the seed not negative.")
    require(Path(output).suffix.lower() == ".csv", f"The output must end in .csv, unlike {output}.")
    require(
        roots or not keys,
        f"A dataset's keys ({', '.join(keys)}) have a meaning only with a labelled dataset.",
    )
    options = SuggestOptions(
        os.fspath(folder),
        [os.fspath(root) for root in roots],
        list(dict.fromkeys(class_name(name.strip()) for name in names if name.strip())),
        count,
        Path(output),
        network,
        sample,
        seed,
        str(device),
        overwrite,
        parse_keys(keys),
    )
    with log_to_console(), only_on_console("classifiers.labelling"):
        return suggest_images(options)


suggest = isolated(suggest_next)
