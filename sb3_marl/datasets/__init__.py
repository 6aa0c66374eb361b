"""Recorded episodes: their forms in memory, in files and in tables, and their way into a model's arrays."""
