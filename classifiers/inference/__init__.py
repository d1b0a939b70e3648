"""Running a model on images: the loop over batches, feature extraction and heatmaps."""
