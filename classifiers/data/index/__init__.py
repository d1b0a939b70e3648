"""The list of a dataset's images and labels, and the file in which it is stored."""
