"""General helpers for files, logging, errors and validation."""
