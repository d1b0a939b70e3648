"""Proposes the label changes and exclusions that would fix the problems an audit found."""

from collections import Counter

import numpy as np

from classifiers.audit.check import Audit
from classifiers.data.datasets.corrections import corrections_in, label_cell
from classifiers.data.index.catalog import LEFT_OUT, TRAIN
from classifiers.utils.errors import some_of
from classifiers.utils.files import Place, atomic_write, write_csv

Remedy = tuple[int, str]  # the new label or `LEFT_OUT`, and the reason


def propose(audit: Audit) -> dict[int, Remedy]:
    """Returns a remedy for each image that needs one, by the image's index.

    Duplicates with conflicting labels get the label that a majority of them have. If there is no
    majority, all of them are left out.

    A leaked image is removed from training, so that validation scores stay comparable. If that
    would leave a class without training images, the other copy is removed instead.
    """
    catalog, labels = audit.dataset.catalog, audit.labels.copy()
    remedies = {
        index: (LEFT_OUT, f"unreadable: {reason}") for index, reason in audit.reasons.items()
    }
    for group in audit.conflicts:
        votes = Counter(labels[group].tolist())
        winner, count = votes.most_common(1)[0]
        tally = some_of(f"{n} as {label_cell(catalog, label)}" for label, n in votes.items())
        for index in group:
            if 2 * count <= len(group) or labels[index] != winner:
                label = winner if 2 * count > len(group) else LEFT_OUT
                reason = f"conflict: copies of {audit.name(group[0])} are labelled {tally}"
                remedies[index] = label, reason
    labels[list(remedies)] = [label for label, _ in remedies.values()]

    def classes_in(indices: list[int]) -> Counter[str]:
        return Counter(name for n in indices for name in catalog.class_names(labels[n]))

    is_training = audit.splits == TRAIN
    training_counts = classes_in(np.flatnonzero(is_training & (labels != LEFT_OUT)).tolist())
    for group in audit.leaks:
        kept = [index for index in group if labels[index] != LEFT_OUT]
        to_remove = [index for index in kept if is_training[index]]
        to_keep = [index for index in kept if not is_training[index]]
        if not (to_remove and to_keep):
            continue
        removed_counts = classes_in(to_remove)
        # Corrections match by path. If a table lists one file twice, a correction removes both
        # rows.
        is_one_file = set(map(audit.name, to_remove)) & set(map(audit.name, to_keep))
        if (
            any(training_counts[name] <= count for name, count in removed_counts.items())
            and not is_one_file
        ):
            to_remove, to_keep = to_keep, to_remove
        else:
            training_counts.subtract(removed_counts)
        remedies |= dict.fromkeys(
            to_remove, (LEFT_OUT, f"leak: a copy of {audit.name(to_keep[0])}")
        )
    return remedies


def write_corrections(path: Place, audit: Audit, remedies: dict[int, Remedy]) -> None:
    """Writes the remedies as CSV, along with earlier corrections so that it can replace them."""
    catalog = audit.dataset.catalog
    rows = {row.path: (row.label, "corrected earlier") for row in corrections_in(catalog)}
    # Exclusions come last, so that they take precedence if a table lists a file twice.
    for index, (label, why) in sorted(remedies.items(), key=lambda item: item[1][0] == LEFT_OUT):
        rows[audit.name(index)] = label_cell(catalog, label), why
    with atomic_write(path, text=True) as file:
        write_csv(file, ["path", "label", "why"], ((name, *row) for name, row in rows.items()))
