"""What today's code is held to."""

# Commits, oldest first. Append each new release.
RELEASES = ["afde526"]

# Defaults that have changed on purpose, each with the override that brings the release's back:
# (release, recipe): ["key=value"]. Only today's new runs get them: a release's checkpoints must
# resume, score and predict as they did without any help.
_ON_A_CPU = ["train.channels_last=false", "train.fold_batch_norm=false"]
OLD_DEFAULTS = {
    ("afde526", recipe): _ON_A_CPU
    for recipe in ("demo", "folder_toynet", "food101_r50", "imagenet_r50", "imagenet_r50_v2")
}
OLD_DEFAULTS["afde526", "finetune"] = [
    *_ON_A_CPU,
    "optimizer.params.freeze_below=0",
    "train.score_start=false",
]
