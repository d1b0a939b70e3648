"""Converts the checkpoints of earlier releases to today's form, and says how their runs differ.

Release 0.1 wrote format 1, and release 0.2 wrote format 1 or 2. `Checkpoint.from_dict` applies the
`upgrade_` functions, so other code sees only today's keys. A run that an earlier release began must
also finish as that release would have finished it. `OldBehaviour` lists what that takes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from classifiers.utils.validation import InvalidValue, parse_yaml, validated

# The options with which today's code splits and scores a dataset as releases 0.1 and 0.2 did.
OLD_SPLIT_OPTIONS = {"keep_copies": True, "group_column": False, "score_training_images": True}
# What those releases assumed about a dataset without any key, where today's code may not. They did
# not record it, but a run's fingerprint of its dataset shows which of these apply.
OLD_LAYOUTS: list[dict[str, Any]] = [{"layout": "class_folders"}, {"layout": "table"}]
OLD_TABLE_GUESSES: list[dict[str, Any]] = [
    {"multi_label": False},  # `desert,trees` was one label
    {"split_column": False},  # a 0/1 column titled `train` was not used
    {"group_column": False},  # a column of patients could be the label
    {"number_column": False},  # each fractional number was a class
    {"encoding": "cp1252"},
    # A blank cell among lists was an image with no labels.
    {"multi_label": True, "label_map": dict.fromkeys(["", "nan", "NaN", "None", "<NA>"], "[]")},
    *({"label_column": position} for position in range(3)),
]
OLD_MULTI_LABEL_GUESS = {"join_copies": False}  # one image in two class folders was two images
OLD_ZIP_GUESS = {"zip_encoding": "cp437"}
_FIRST_PREPROCESSING_KEYS = {
    "dataloader": ("image_size", "crop_ratio", "interpolation", "squash"),
    "model": ("mean", "std"),
}


@dataclass(frozen=True)
class OldBehaviour:
    """What a run keeps from the release that began it. All is false for a run of this release.

    Attributes:
        fixed_settings: no setting is adapted to the network. The run keeps its parameter groups
            and its arithmetic, and neither fits a head nor evaluates before training.
        old_split: the run keeps the split of `OLD_SPLIT_OPTIONS`, in which identical files, or one
            patient's images, may be on both sides.
        float32_on_cpu: a CPU trains in float32 unless the config asks for bfloat16.
        scores_every_epoch: no evaluation is skipped, however large the validation set is.
    """

    fixed_settings: bool = False
    old_split: bool = False
    float32_on_cpu: bool = False
    scores_every_epoch: bool = False

    @classmethod
    def of_format(cls, version: int) -> "OldBehaviour":
        """Takes `RunRecord.defaults`, the newest format of the release that began the run."""
        is_earlier = version < 3
        return cls(version == 1, is_earlier, is_earlier, is_earlier)


def upgrade_run(content: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `defaults`, which release 0.1 did not write."""
    return {"defaults": 1, **content}


def upgrade_card(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds `custom_preprocessing`, which release 0.1 did not write for a custom transform.

    Each value is the one that the run's config stated, or else that of the initial weights.
    """
    if any(content.get(key) is not None for key in ("preprocessing", "custom_preprocessing")):
        return content
    if not {"config", "inherited"} <= content.keys():
        raise InvalidValue("preprocessing is missing")
    config = parse_yaml(validated(str, content["config"], "config"), "config")
    preprocessing = validated(dict[str, Any], content["inherited"], "inherited")
    for group, keys in _FIRST_PREPROCESSING_KEYS.items():
        for key in keys if isinstance(config.get(group), dict) else ():
            if (value := config[group].get(key)) is None:
                continue
            if "${" in str(value):  # An interpolation in a stored file is never resolved.
                value = None
            elif group == "model" and isinstance(value, int | float):
                value = [value] * 3
            preprocessing[key] = value
    return {**content, "custom_preprocessing": preprocessing}


def upgrade_trainer_state(state: Any) -> Any:
    """Adds the keys that release 0.1 did not write in the state of the `Evaluation` hook.

    A damaged state is returned unchanged, since it is validated only when the run resumes.
    """
    hooks = state.get("hooks") if isinstance(state, Mapping) else None
    if not (isinstance(hooks, Mapping) and isinstance(saved := hooks.get("Evaluation"), Mapping)):
        return state
    added = {
        "lower_is_better": isinstance(metric := saved.get("metric"), str) and "loss" in metric,
        "best_scores": {},
        "chose_best": saved.get("best") is not None,
        "last_ranked": -1,
    }
    return {**state, "hooks": {**hooks, "Evaluation": {**added, **saved}}}
