"""Where the bytes of a dataset are kept: folders, zip archives, tar shards and packs."""
