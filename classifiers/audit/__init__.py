"""Finds problems in a dataset, such as unreadable images and leaks, without changing it."""

from classifiers.audit.check import Audit

__all__ = ["Audit"]
