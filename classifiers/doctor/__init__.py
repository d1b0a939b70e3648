"""`classifiers doctor`: whether this machine trains correctly, and how fast.

The command's own process uses only the standard library, so that it outlives a broken PyTorch or
driver. The checks run in `worker.py`, one process a device.
"""
