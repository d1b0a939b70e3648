"""What the formats of annotation tools share: sets of labels, and labels that belong to boxes."""

from collections.abc import Collection, Sequence

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import NoLabels
from classifiers.utils.errors import some_of


def label_values(
    file: str, label_sets: Sequence[Collection[str] | None], options: ReadOptions
) -> list[list[str] | str | None]:
    """One column's values: lists if images have several labels, and otherwise the one label.

    None stands for an image that nobody has labelled, and an empty set for one with no label.
    """
    several = next((labels for labels in label_sets if labels and len(labels) > 1), None)
    if several and options.multi_label is False:
        raise NoLabels(
            f"{file} gives an image several labels ({some_of(sorted(several), 3)}), but "
            "multi_label is false."
        )
    if options.multi_label or several:
        return [None if labels is None else sorted(labels) for labels in label_sets]
    return [min(labels) if labels else None for labels in label_sets]


def require_choice_for_regions(file: str, options: ReadOptions) -> None:
    """Stops unless a key says how the labels of boxes or outlines become those of whole images."""
    if options.multi_label is None:
        raise Ambiguous(
            f"{file} labels boxes or outlines within the images, as for object detection. Each "
            "whole image can be given the classes of its objects.",
            [{"multi_label": True}, {"multi_label": False}],
        )
