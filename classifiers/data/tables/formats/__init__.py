"""The formats of tables other than delimited text. Each is read into a `Sheet`."""
