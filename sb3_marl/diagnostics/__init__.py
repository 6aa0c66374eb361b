"""Watches a run for the logs and the diagnoses. Nothing here draws a random number or changes what is learned."""
