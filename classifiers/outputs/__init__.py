"""Protects users' files: a command replaces only an unchanged file that it wrote itself.

Before its long work, a command passes its output paths to `claim`, and gets an `Output` for each.
Writing to an `Output`, in place of the path, adds the file to its folder's `Record`.
"""

from classifiers.outputs.claiming import (
    EARLIER,
    RUN_FILE,
    Output,
    claim,
    claim_model,
    has_content,
    run_output,
    set_aside,
)
from classifiers.outputs.record import RECORD_NAME, Entry, Record, entry_of, is_ours, record_of
from classifiers.utils.files import Place

__all__ = [
    "EARLIER",
    "RECORD_NAME",
    "RUN_FILE",
    "Entry",
    "Output",
    "Place",
    "Record",
    "claim",
    "claim_model",
    "entry_of",
    "has_content",
    "is_ours",
    "record_of",
    "run_output",
    "set_aside",
]
