"""Compares the speed of our loader and training step with other libraries', in one run."""
