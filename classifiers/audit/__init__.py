"""Finding what is wrong with a dataset, without changing it."""

from classifiers.audit.check import Audit

__all__ = ["Audit"]
