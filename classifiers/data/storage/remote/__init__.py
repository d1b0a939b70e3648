"""Reads datasets from object stores and web servers, and caches local copies of them."""
