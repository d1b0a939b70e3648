"""Decodes, crops and resizes images. Training and the runtime share this code."""
