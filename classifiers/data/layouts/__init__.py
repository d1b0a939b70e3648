"""The ways in which a dataset can be arranged and labelled, and how each is recognised."""
