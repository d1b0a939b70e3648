"""`ImageDataset`, with its splits, groups, corrections and content digests."""
