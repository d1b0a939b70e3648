"""`classifiers doctor`, which checks that this machine trains correctly and measures its speed.

The command's main process imports only the standard library, so that it survives a broken PyTorch
or driver. The checks run in `worker.py`, with one process for each device.
"""
