"""Writes a restored model in the export format that a file's suffix names."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classifiers.checkpoint.format import write_weights
from classifiers.checkpoint.sharing import shareable_card, shareable_datasets
from classifiers.data.datasets.intensity import require_known_range
from classifiers.deploy.export import export, output_names
from classifiers.deploy.int8 import Int8Report, export_int8
from classifiers.deploy.labelled import open_splits
from classifiers.deploy.native import export_native
from classifiers.deploy.native_card import not_applied
from classifiers.deploy.restore import Restored
from classifiers.outputs import Place, claim_model
from classifiers.utils.logs import log_to_console
from classifiers.utils.sizes import Size, in_words

_RUNTIMES = {".onnx": "ONNX Runtime and classifiers-runtime", ".pt2": "torch.export"}
_WEIGHTS = ".safetensors"


@dataclass(frozen=True, repr=False)
class Exported:
    """The result of `export`.

    Attributes:
        error: the largest difference between the file's logits and the checkpoint's. With `int8`,
            it is measured on the float32 model, before quantisation.
        library: the library that loads a native export.
        not_applied: what that library has no place for, such as thresholds.
    """

    path: Path
    error: float
    image_size: Size | None
    source: str
    outputs: tuple[str, ...] = ()
    int8: Int8Report | None = None
    library: str | None = None
    not_applied: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        wrote = f"Wrote {self.path} from {self.source}"
        if self.library:
            rest = f"\nYour code must apply the model's {' and '.join(self.not_applied)}, as the "
            return (
                f"{wrote}.\nChecked with {self.library}: its logits are within {self.error:.1e} of "
                "the checkpoint's." + f"{rest}folder's README.md says." * bool(self.not_applied)
            )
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


def write_native(restored: Restored, folder: Path, overwrite: bool) -> Exported:
    """Does the work of `classifiers.export` for the native format."""
    library, error = export_native(restored, folder, overwrite)
    size, rest = restored.transform.size, tuple(not_applied(restored))
    return Exported(folder, error, size, str(restored), library=library, not_applied=rest)


def write_export(
    restored: Restored,
    path: Path,
    overwrite: bool,
    int8: Place | None,
    max_loss: float,
    keys: dict[str, Any],
) -> Exported:
    """Does the work of `classifiers.export`, which describes the arguments."""
    report = None
    if path.suffix == _WEIGHTS:
        card = shareable_card(restored.card)
        datasets = shareable_datasets(restored.training_data)
        write_weights(path, restored.model.state_dict(), card, restored.ood_features, datasets)
        return Exported(path, 0.0, getattr(restored.transform, "size", None), str(restored))
    if int8 is None:
        error = export(restored, path)
    else:
        with log_to_console():
            train, val = open_splits(restored, os.fspath(int8), keys)
            claim_model(path, overwrite, val.sources(), val.catalog.image_files())
            if keys.get("intensity_range") is None:
                require_known_range(val, "intensity_range")
            error, report = export_int8(restored, path, train, val, max_loss)
    outputs = tuple(output_names(restored))
    return Exported(path, error, restored.transform.size, str(restored), outputs, report)
