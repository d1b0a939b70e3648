"""The Python functions `fit`, `check`, `calibrate` and `export`. See docs/python.md."""
