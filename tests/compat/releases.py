"""What today's code is held to."""

# Commits, oldest first. Append each new release.
RELEASES = ["afde526"]

# Defaults that have changed on purpose, each with the override that brings the release's back:
# (release, recipe): ["key=value"]. Only today's code gets them, and only with a recipe's name:
# a release's checkpoints and config.yaml must mean what they did without any help.
OLD_DEFAULTS = {}
