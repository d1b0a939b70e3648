"""`export` writes a checkpoint as a file that can be used without this package."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from classifiers.api.isolation import isolated
from classifiers.outputs import Place, claim_model
from classifiers.utils.errors import require

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from classifiers.config.overrides import Overrides
    from classifiers.deploy.write_export import Exported

MAX_LOSS = 2.0  # percentage points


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
    format: str | None = None,
    **keys: Any,
) -> Exported:
    """Exports a checkpoint. An ONNX or `torch.export` file is then checked against it.

    Args:
        checkpoint: the model to export.
        output: a file ending in `.onnx`, `.pt2` (`torch.export`) or `.safetensors` (only the
            weights and the model card).
        config_file, overrides: needed only for a custom network or transform.
        ema: export the EMA weights instead of the live ones.
        overwrite: replace the file at `output`. This is needed even for an earlier export.
        int8: a dataset with which to quantise the ONNX model. Its training images set the ranges,
            and its validation images score the result.
        max_loss: the percentage points of accuracy, or of R² for a number, that `int8` may lose.
            The default is 2.
        format: `native` makes `output` a folder that timm or transformers loads by itself.
        keys: options of that dataset, such as `label_column=1`.

    Returns:
        The file's path, and how closely its logits match the checkpoint's.

    Raises:
        UserError: for invalid arguments, or if the exported model fails its check.
    """
    path = Path(output)
    _check_options(path, format, int8, max_loss, keys)
    inputs = [file for file in (checkpoint, config_file) if isinstance(file, str | os.PathLike)]
    claim_model(path / "model.safetensors" if format else path, overwrite, inputs)
    # Imported here, so that a refusal does not wait for torch.
    from classifiers.deploy.restore import restore
    from classifiers.deploy.write_export import write_export, write_native

    restored = restore(checkpoint, config_file, overrides, ema)
    if format:
        return write_native(restored, path, overwrite)
    max_loss = MAX_LOSS if max_loss is None else max_loss
    return write_export(restored, path, overwrite, int8, max_loss, keys)


def _check_options(
    path: Path, form: str | None, int8: Place | None, max_loss: float | None, keys: dict[str, Any]
) -> None:
    flag = "--int8 (int8= in Python)"
    is_file = path.suffix in (".onnx", ".pt2", ".safetensors")
    require(form in (None, "native"), f"The only format to name is native, not {form!r}.")
    require(
        is_file or form,
        f"The output must end in .onnx, .pt2 or .safetensors, unlike {path}. For a folder, add "
        "--format native (format='native' in Python).",
    )
    require(not (form and is_file), f"The native format is a folder, so it cannot be {path}.")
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


export = isolated(export_checkpoint)
