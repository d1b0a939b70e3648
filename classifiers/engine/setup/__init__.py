"""Deciding everything that a config leaves open, before the first training step."""
