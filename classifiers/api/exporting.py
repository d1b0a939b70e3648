"""`export`: from a checkpoint to a file that runs without this package."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from classifiers.api.guest import as_guest
from classifiers.outputs import Place, claim
from classifiers.sizes import Size, in_words

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from classifiers.config.overrides import Overrides


@dataclass(frozen=True, repr=False)
class Exported:
    """`error` is the largest difference between the file's logits and the checkpoint's."""

    path: Path
    error: float
    image_size: Size
    source: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        runtime = "ONNX Runtime" if self.path.suffix == ".onnx" else "torch.export"
        return (
            f"Wrote {self.path} from {self.source}: N x 3 x {in_words(self.image_size)} uint8 "
            f"images to logits.\nChecked with {runtime}: its logits are within {self.error:.1e} "
            "of the checkpoint's."
        )


def export_checkpoint(
    checkpoint: Place,
    output: Place,
    config_file: Place | DictConfig | None = None,
    overrides: Overrides = (),
    *,
    ema: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Writes a checkpoint as ONNX (`.onnx`) or `torch.export` (`.pt2`), and checks the result.

    Args:
        config_file, overrides: needed only for a network that has no name.
        ema: export the EMA weights instead of the live ones.
        overwrite: replace a file that is not an earlier export.
    """
    path = Path(output)
    inputs = [file for file in (checkpoint, config_file) if isinstance(file, str | os.PathLike)]
    claim({path: "export"}, overwrite, inputs)
    from classifiers.deploy.export import export  # a refusal does not wait for torch
    from classifiers.deploy.restore import restore

    restored = restore(checkpoint, config_file, overrides, ema)
    return Exported(path, export(restored, path), restored.transform.size, str(restored))


export = as_guest(export_checkpoint)
