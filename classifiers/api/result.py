"""`Run`: what `fit` returns."""

import functools
import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.api.exporting import Exported, export
from classifiers.api.guest import as_guest, framed
from classifiers.checkpoint.store import BEST, FINAL
from classifiers.deploy import Predictor
from classifiers.errors import require
from classifiers.outputs import Place

_SHOWN = ("accuracy", "mean_average_precision", "f1_macro", "num_images")


class Run:
    """A finished run. `metrics`, `predictor`, `export` and the report are of its final weights.

    Attributes:
        metrics: the content of `eval.json`. Empty if nothing was validated.
        checkpoint: `model_final.pth`.
        best_checkpoint: `model_best.pth`, the weights that validated best on the way, or None.
    """

    def __init__(self, output_dir: Path, cfg: DictConfig) -> None:
        self.output_dir, self._cfg = output_dir, cfg
        self.checkpoint, self.report = output_dir / FINAL, output_dir / "report.html"
        self.best_checkpoint = best if (best := output_dir / BEST).is_file() else None
        scores = output_dir / "eval.json"
        self.metrics: dict[str, Any] = json.loads(scores.read_bytes()) if scores.is_file() else {}
        self._html = self.report.read_text("utf-8", "replace") if self.report.is_file() else ""
        self._version = version_of(self.checkpoint)

    @functools.cached_property
    def predictor(self) -> Predictor:
        self._require_own_weights()
        return as_guest(Predictor)(self.checkpoint, self._cfg, device=self._cfg.train.device)

    def export(
        self, output: Place, *, ema: bool = False, overwrite: bool = False, **options: Any
    ) -> Exported:
        """As `classifiers.export`, whose `options` include `int8` and `max_loss`."""
        self._require_own_weights()
        return export(self.checkpoint, output, self._cfg, ema=ema, overwrite=overwrite, **options)

    def _require_own_weights(self) -> None:
        require(
            version_of(self.checkpoint) == self._version,
            f"{self.checkpoint} has been replaced or removed since this run. Use the result of "
            "the later `fit`, or give each call its own output_dir.",
        )

    def __repr__(self) -> str:
        scores = "".join(
            f", {k}={round(self.metrics[k], 4)}" for k in _SHOWN if self.metrics.get(k) is not None
        )
        return f"Run({str(self.output_dir)!r}{scores})"

    def _repr_html_(self) -> str | None:
        return framed(self._html, "Evaluation report") if self._html else None


def version_of(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None
