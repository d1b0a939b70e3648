"""Launching, the training step, hooks and the output folder.

Imports nothing itself: the launcher uses `launch` and `signals`, and never needs torch.
"""
