"""Progress on the console: a bar in a terminal or a notebook, plain lines elsewhere."""

import datetime
import logging
import math
from collections.abc import Callable

from detectron2.utils.events import EventWriter, get_event_storage

from classifiers.engine.setup.length import Length
from classifiers.utils.logs import progress_bar

logger = logging.getLogger(__name__)
_LOSSES = {"total_loss": "loss", "val_loss": "val loss"}


class ProgressWriter(EventWriter):
    """Shows the losses, the speed, and the texts that `scores` returns."""

    def __init__(self, length: Length, start_iter: int, scores: Callable[[], list[str]]) -> None:
        self.length, self._scores = length, scores
        self._bar = progress_bar(
            total=length.max_iter,
            initial=start_iter,
            bar_format="{desc} |{bar}| {remaining} left{postfix}",
            dynamic_ncols=True,
            smoothing=0.05,
            disable=not length.trains,
        )

    def _epoch(self, steps: int) -> str:
        done, total = self.length.epochs_at(steps), self.length.epochs
        return f"epoch {math.ceil(done)}/{math.ceil(total)}" if done and total else ""

    def advance(self, steps: int) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(self._epoch(steps) or f"iter {steps}", refresh=False)
            self._bar.update(steps - self._bar.n)

    def write(self) -> None:
        storage = get_event_storage()
        latest = {name: value for name, (value, _) in storage.latest().items()}
        figures = [
            f"{title} {latest[name]:.3f}" for name, title in _LOSSES.items() if name in latest
        ]
        figures += self._scores()
        if "images_per_second" in latest:
            figures.append(f"{latest['images_per_second']:,.0f} images/s")
        self._bar.set_postfix_str(", ".join(figures), refresh=False)
        left = datetime.timedelta(seconds=round(latest["eta_seconds"]))
        steps = storage.iter + 1
        parts = [self._epoch(steps), f"iter {steps}/{self.length.max_iter}", *figures]
        line = "  ".join([*filter(None, parts), f"lr {latest['lr']:.3g}", f"{left} left"])
        is_shown = self._bar.disable and self.length.trains
        logger.log(logging.INFO if is_shown else logging.DEBUG, line)

    def close(self) -> None:
        self._bar.close()
