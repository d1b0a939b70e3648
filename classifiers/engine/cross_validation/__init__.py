"""Cross-validation: one ordinary run for each fold, and their pooled results."""
