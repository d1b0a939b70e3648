"""The default training options."""

from classifiers.config import default_train

train = default_train()  # docs/configs.md lists the keys
