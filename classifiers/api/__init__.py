"""`fit`, `check` and `export`: the commands as functions. docs/python.md describes them."""
