"""The corrections that would settle a check's findings."""

import io
from collections import Counter
from pathlib import Path

import numpy as np

from classifiers.audit.check import Audit
from classifiers.data.sources.catalog import LEFT_OUT, TRAIN
from classifiers.data.sources.corrections import corrections_in, label_cell
from classifiers.errors import some_of
from classifiers.files import write_csv, write_text
from classifiers.outputs import seal

Remedy = tuple[int, str]  # one of the catalog's labels or `LEFT_OUT`, and why


def propose(audit: Audit) -> dict[int, Remedy]:
    """By image. Copies take the label that most of them have, and with no such label all go.

    A leak goes from training, so that scores stay comparable, unless a class would lose its last
    training image.
    """
    catalog, labels = audit.dataset.catalog, audit.labels.copy()
    remedies = {index: (LEFT_OUT, f"unreadable: {why}") for index, why in audit.reasons.items()}
    for group in audit.conflicts:
        votes = Counter(labels[group].tolist())
        winner, count = votes.most_common(1)[0]
        tally = some_of(f"{n} as {label_cell(catalog, label)}" for label, n in votes.items())
        for index in group:
            if 2 * count <= len(group) or labels[index] != winner:
                label = winner if 2 * count > len(group) else LEFT_OUT
                why = f"conflict: copies of {audit.name(group[0])} are labelled {tally}"
                remedies[index] = label, why
    labels[list(remedies)] = [label for label, _ in remedies.values()]

    def classes_in(indices: list[int]) -> Counter[str]:
        return Counter(name for n in indices for name in catalog.class_names(labels[n]))

    is_training = audit.splits == TRAIN
    trained = classes_in(np.flatnonzero(is_training & (labels != LEFT_OUT)).tolist())
    for group in audit.leaks:
        kept = [index for index in group if labels[index] != LEFT_OUT]
        going = [index for index in kept if is_training[index]]
        staying = [index for index in kept if not is_training[index]]
        if not (going and staying):
            continue
        loss = classes_in(going)
        # A correction goes by the path, so it would take both if a table lists one file twice.
        is_one_file = set(map(audit.name, going)) & set(map(audit.name, staying))
        if any(trained[name] <= count for name, count in loss.items()) and not is_one_file:
            going, staying = staying, going
        else:
            trained.subtract(loss)
        remedies |= dict.fromkeys(going, (LEFT_OUT, f"leak: a copy of {audit.name(staying[0])}"))
    return remedies


def write_corrections(path: Path, audit: Audit, remedies: dict[int, Remedy]) -> None:
    """With the corrections that were passed in, so that the file can take their place."""
    catalog = audit.dataset.catalog
    rows = {row.path: (row.label, "corrected earlier") for row in corrections_in(catalog)}
    # What leaves a file out comes last, and so wins where a table lists it twice.
    for index, (label, why) in sorted(remedies.items(), key=lambda item: item[1][0] == LEFT_OUT):
        rows[audit.name(index)] = label_cell(catalog, label), why
    text = io.StringIO()
    write_csv(text, ["path", "label", "why"], ((name, *row) for name, row in rows.items()))
    write_text(path, seal(text.getvalue()))
