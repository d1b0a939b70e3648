"""`auto` finds and trains the best model within a time limit, in the caller's process."""

import logging
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifiers.api.isolation import isolated
from classifiers.api.result import Run
from classifiers.api.tables import as_root
from classifiers.auto.request import Request
from classifiers.auto.search import run_search
from classifiers.config.overrides import Overrides
from classifiers.engine.launch.signals import StopRequest
from classifiers.outputs import Place
from classifiers.utils.errors import Stopped, require
from classifiers.utils.logs import log_to_console

logger = logging.getLogger(__name__)


@isolated
def auto(
    root: Place | Any,
    minutes: float = 10,
    max_ms: float | None = None,
    unlabelled: Place | None = None,
    output_dir: Place | None = None,
    overrides: Overrides | None = None,
    *,
    networks: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Run:
    """Chooses a pretrained network for the images in `root`, trains it and scores it.

    Repeating the same call continues an interrupted search, or returns the finished one.

    Args:
        root: a dataset, in any form that `fit` takes.
        minutes: the time to spend. Downloads do not count.
        max_ms: the most milliseconds that the model may take for one image on this machine.
        unlabelled: a folder of further images, from which a fast model can learn with a teacher.
        output_dir: by default `output/auto`, with a number added if another run is there.
        overrides: options of the dataset such as `label_column`, or keys such as `train.seed`.
        networks: the names of the networks to try, starting with the cheapest.
        overwrite: replace the run in `output_dir`, and other files that are in the way.

    Returns:
        The winner's `Run`, whose `leaderboard` lists all that was tried.

    Raises:
        UserError: for a mistake in the arguments or the data, or if no network can be used.
        KeyboardInterrupt: when interrupted, after saving the best model so far.
    """
    started, root = time.monotonic(), as_root(root)
    for name, place in (("root", root), ("unlabelled", unlabelled), ("output_dir", output_dir)):
        is_path = isinstance(place, str | os.PathLike) and os.fspath(place)
        require(
            is_path or (place is None and name != "root"),
            f"{name} must be a path, not {place!r:.80}.",
        )
    names = [networks] if isinstance(networks, str) else list(networks or ())
    images = None if unlabelled is None else os.fspath(unlabelled)
    request = Request(os.fspath(root), minutes, max_ms, images, names, overrides or ())
    folder, stop = Path(output_dir) if output_dir else None, StopRequest(signal.default_int_handler)
    with log_to_console():
        try:
            return Run(
                run_search(request, folder, overwrite, started, stop),
                request.device_config(),
            )
        except Stopped as stopped:
            saved = f" The best model so far is {stopped.saved}." if stopped.saved else ""
            logger.info(f"Stopped.{saved} The same call continues the search.")
            number = stopped.number
    if number != signal.SIGINT:
        signal.raise_signal(number)  # it was meant for the caller, whose handler is back
    raise KeyboardInterrupt
