"""Writes a dataset as a pack, in a local folder or an object store."""
