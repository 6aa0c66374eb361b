"""Tables with a row for each agent and step: CSV, Parquet and DataFrames. pandas reads and writes them."""
