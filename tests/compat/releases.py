"""The releases that today's code is compared with, and the defaults that have changed since."""

# Commits, oldest first. Append each new release.
RELEASES = ["afde526", "f1a6b38"]

_PLAIN_CPU_ARITHMETIC = ["train.channels_last=false", "train.fold_batch_norm=false"]
_FIXED_CROPPING = [
    "dataloader.squash=null",
    "dataloader.train.dataset.transform.scale=[0.35,1.0]",
    "dataloader.train.dataset.transform.flip=0.5",
]

# Defaults that have changed on purpose, each with the override that restores the release's value:
# (release, recipe): ["key=value"]. Only today's new runs get them. A release's checkpoints must
# resume, score and predict as they did without any help.
OLD_DEFAULTS = {
    ("afde526", recipe): _PLAIN_CPU_ARITHMETIC
    for recipe in ("demo", "folder_toynet", "food101_r50", "imagenet_r50", "imagenet_r50_v2")
}
OLD_DEFAULTS["afde526", "finetune"] = [
    *_PLAIN_CPU_ARITHMETIC,
    *_FIXED_CROPPING,
    "optimizer.params.freeze_below=0",
    "train.score_start=false",
]
OLD_DEFAULTS["f1a6b38", "finetune"] = OLD_DEFAULTS["f1a6b38", "fewshot"] = _FIXED_CROPPING

# Restores how releases 0.1 and 0.2 split data that has identical files or a column of patients.
OLD_SPLIT = [
    "dataloader.train.dataset.keep_copies=true",
    "dataloader.train.dataset.group_column=false",
]
