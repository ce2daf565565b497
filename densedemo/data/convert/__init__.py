"""Converters from raw logs (text, gzip or Parquet) to data files, one module for each format."""
