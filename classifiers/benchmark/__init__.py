"""Our loader and training step beside their peers, in one interleaved run."""
