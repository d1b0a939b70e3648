"""Crops, resizes and augments single images."""
