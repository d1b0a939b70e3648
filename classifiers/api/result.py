"""`Run` is the result of `fit` and of `auto`."""

import functools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from classifiers.api.exporting import export
from classifiers.api.isolation import isolated
from classifiers.api.notebook import as_iframe
from classifiers.auto.workspace import LEADERBOARD
from classifiers.checkpoint.store import BEST, FINAL
from classifiers.deploy import Predictor
from classifiers.deploy.write_export import Exported
from classifiers.engine.folder import RunFolder
from classifiers.engine.reuse import version_of
from classifiers.outputs import Place
from classifiers.utils.errors import require
from classifiers.utils.validation import parse_json

_SCORES_IN_REPR = (
    "accuracy",
    "mean_average_precision",
    "f1_macro",
    "mae",
    "r2",
    "mean_skill",
    "num_images",
)


class Run:
    """A finished run. `metrics`, `predictor`, `export` and the report use its final weights.

    Attributes:
        metrics: the content of `eval.json`. It is empty if nothing was validated.
        output_dir, report, checkpoint: the run's folder, `report.html` and `model_final.pth`.
        best_checkpoint: `model_best.pth`, which holds the weights that validated best, or None.
            Their validation score is optimistic, since they were selected by it.
        leaderboard: the content of `leaderboard.json`, which only `auto` writes, or an empty list.
    """

    def __init__(self, output_dir: Path, cfg: DictConfig) -> None:
        self.output_dir, self._cfg = output_dir, cfg
        self.checkpoint, self.report = output_dir / FINAL, output_dir / "report.html"
        self.best_checkpoint = best if (best := output_dir / BEST).is_file() else None
        self.metrics = RunFolder(str(output_dir)).read_scores()
        board = output_dir / LEADERBOARD
        self.leaderboard = (
            parse_json(list[dict[str, object]], board.read_bytes(), str(board))
            if board.is_file()
            else []
        )
        self._html = self.report.read_text("utf-8", "replace") if self.report.is_file() else ""
        self._version = version_of(self.checkpoint)

    @functools.cached_property
    def predictor(self) -> Predictor:
        """A `Predictor` of the final weights. Raises `UserError` if they have been replaced."""
        self._require_unchanged_weights()
        return isolated(Predictor)(self.checkpoint, self._cfg, device=self._cfg.train.device)

    def export(
        self, output: Place, *, ema: bool = False, overwrite: bool = False, **options: Any
    ) -> Exported:
        """Exports the final weights. See `classifiers.export` for the options and the result."""
        self._require_unchanged_weights()
        return export(self.checkpoint, output, self._cfg, ema=ema, overwrite=overwrite, **options)

    def _require_unchanged_weights(self) -> None:
        require(
            version_of(self.checkpoint) == self._version,
            f"{self.checkpoint} has been replaced or removed since this run. Use the result of "
            "the later `fit`, or give each call its own output_dir.",
        )

    def __repr__(self) -> str:
        scores = "".join(
            f", {key}={round(value, 4)}"
            for key in _SCORES_IN_REPR
            if isinstance(value := self.metrics.get(key), int | float)
        )
        return f"Run({str(self.output_dir)!r}{scores})"

    def _repr_html_(self) -> str | None:
        return as_iframe(self._html, "Evaluation report") if self._html else None
