"""Decides what a new head keeps of a checkpoint's head, when their outputs differ."""

import torch
from torch import nn

from classifiers.checkpoint import ModelCard
from classifiers.modeling.weights import output_layers
from classifiers.tasks import task_named


def kept_rows(saved: ModelCard, card: ModelCard) -> dict[int, int]:
    """Maps each of the card's logits to the saved model's logit for the same class or number."""
    if _meanings(saved) == _meanings(card):
        return {row: row for row in range(len(card.class_names or ()))}
    saved_rows = {meaning: row for row, meaning in enumerate(_meanings(saved))}
    return {row: saved_rows[key] for row, key in enumerate(_meanings(card)) if key in saved_rows}


def knows_every_output(saved: ModelCard, card: ModelCard) -> bool:
    """Whether the saved head has at least one trained logit for each of the card's outputs."""
    kept, rows = kept_rows(saved, card), range(len(card.class_names or ()))
    parts = task_named(card.task, card.targets).parts
    return all(not kept.keys().isdisjoint(rows[part.logits]) for part in parts)


def _meanings(card: ModelCard) -> list[tuple[str, bool]]:
    """Each logit's name, and whether it is a number. A class may be named like a number column."""
    if not card.targets:
        return [(name, False) for name in card.class_names or ()]
    return [(name, t.is_number) for t in card.targets for name in t.logit_names]


@torch.no_grad()
def adapt_to_targets(model: nn.Module, saved: ModelCard, card: ModelCard) -> None:
    """Completes a head that was loaded with `kept_rows`, so that each output starts sensibly.

    A number is converted to the new mean and standard deviation, so its predictions stay the same.
    A new class starts as the mean of its column's old classes, and a new output starts at 0.
    """
    if not card.targets or not (kept := kept_rows(saved, card)):
        return
    old_targets = {target.name: target for target in saved.targets}
    num_logits = len(card.class_names or ())
    for layer in output_layers(model).values():
        weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
        if weight is None or len(weight) != num_logits:
            continue
        for part, target in zip(task_named(card.task, card.targets).parts, card.targets):
            rows = range(num_logits)[part.logits]
            old_rows, new_rows = [n for n in rows if n in kept], [n for n in rows if n not in kept]
            for values in [weight] if bias is None else [weight, bias]:
                values[new_rows] = values[old_rows].mean(0) if old_rows else 0
            if old_rows and target.is_number:
                old = old_targets[target.name]
                weight[old_rows] *= old.std / target.std
                if bias is not None:
                    bias[old_rows] *= old.std / target.std
                    bias[old_rows] += (old.mean - target.mean) / target.std
