"""`export`: from a checkpoint to a file that runs without this package."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from classifiers.api.guest import as_guest
from classifiers.errors import require
from classifiers.outputs import Place, claim
from classifiers.sizes import Size, in_words

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from classifiers.config.overrides import Overrides
    from classifiers.deploy.int8 import Int8Report

MAX_LOSS = 2.0  # percentage points
_RUNTIMES = {".onnx": "ONNX Runtime", ".pt2": "torch.export"}
_WEIGHTS = ".safetensors"


@dataclass(frozen=True, repr=False)
class Exported:
    """`error` is the largest difference between the file's logits and the checkpoint's. With
    `int8`, it is that of the float32 model that was quantised."""

    path: Path
    error: float
    image_size: Size | None
    source: str
    outputs: tuple[str, ...] = ()
    int8: Int8Report | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        wrote = f"Wrote {self.path} from {self.source}"
        if not (self.outputs and self.image_size):
            return (
                f"{wrote}, with their card. It predicts as the checkpoint does, but cannot resume."
            )
        check = self.int8 or (
            f"Checked with {_RUNTIMES[self.path.suffix]}: its logits are within {self.error:.1e} "
            "of the checkpoint's."
        )
        inputs = f"N x 3 x {in_words(self.image_size)} uint8 images"
        return f"{wrote}: {inputs} to {' and '.join(self.outputs)}.\n{check}"


def export_checkpoint(
    checkpoint: Place,
    output: Place,
    config_file: Place | DictConfig | None = None,
    overrides: Overrides = (),
    *,
    ema: bool = False,
    overwrite: bool = False,
    int8: Place | None = None,
    max_loss: float | None = None,
    **keys: Any,
) -> Exported:
    """Writes a checkpoint as ONNX (`.onnx`) or `torch.export` (`.pt2`), and checks the result. Or
    writes its weights and card alone (`.safetensors`).

    Args:
        config_file, overrides: needed only for a network that has no name.
        ema: export the EMA weights instead of the live ones.
        overwrite: replace a file that is not an earlier export.
        int8: a dataset. Its training images quantise the ONNX, and its validation images score it.
        max_loss: the percentage points of accuracy that `int8` may lose. By default, 2.
        keys: those of that dataset, such as `label_column=1`.
    """
    path = Path(output)
    _check_options(path, int8, max_loss, keys)
    inputs = [file for file in (checkpoint, config_file) if isinstance(file, str | os.PathLike)]
    claim({path: "export"}, overwrite, inputs)
    from classifiers.checkpoint.format import write_weights  # a refusal does not wait for torch
    from classifiers.deploy.export import export, output_names
    from classifiers.deploy.int8 import export_int8
    from classifiers.deploy.labelled import open_splits
    from classifiers.deploy.restore import restore
    from classifiers.logs import log_to_console

    restored, report = restore(checkpoint, config_file, overrides, ema), None
    if path.suffix == _WEIGHTS:
        write_weights(path, restored.model.state_dict(), restored.card, restored.known)
        return Exported(path, 0.0, getattr(restored.transform, "size", None), str(restored))
    if int8 is None:
        error = export(restored, path)
    else:
        with log_to_console():
            train, val = open_splits(restored, os.fspath(int8), keys)
            claim({path: "export"}, overwrite, val.sources(), val.catalog.image_files())
            bound = MAX_LOSS if max_loss is None else max_loss
            error, report = export_int8(restored, path, train, val, bound)
    outputs = tuple(output_names(restored))
    return Exported(path, error, restored.transform.size, str(restored), outputs, report)


def _check_options(
    path: Path, int8: Place | None, max_loss: float | None, keys: dict[str, Any]
) -> None:
    flag = "--int8 (int8= in Python)"
    require(
        path.suffix in (*_RUNTIMES, _WEIGHTS),
        f"The output must end in .onnx, .pt2 or .safetensors, unlike {path}.",
    )
    if int8 is None:
        require(max_loss is None, f"A largest loss has a meaning only with {flag}.")
        require(not keys, f"A dataset's keys ({', '.join(keys)}) have a meaning only with {flag}.")
        return
    require(
        isinstance(int8, str | os.PathLike) and int8 != "",
        f"{flag} takes the dataset to calibrate and score on, not {int8!r}.",
    )
    require(path.suffix == ".onnx", f"With {flag} the output must end in .onnx, unlike {path}.")
    require(
        max_loss is None or max_loss >= 0,
        f"--max-loss (max_loss= in Python) is in percentage points, from 0, not {max_loss}.",
    )


export = as_guest(export_checkpoint)
