"""Reading tables of labels, from text files and from Parquet."""
