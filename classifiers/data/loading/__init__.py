"""Turns a dataset into batches: the sampler, the loaders, and their threads and processes."""
