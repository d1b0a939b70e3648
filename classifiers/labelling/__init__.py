"""Chooses which images to label next, and writes the page on which to label them."""
