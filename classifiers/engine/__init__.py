"""Runs training and evaluation: launching, the training step, hooks and the output folder.

This file imports nothing, so that the launcher can start without importing torch.
"""
