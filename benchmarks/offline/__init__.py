"""Learning from logs, judging from logs, and reading large tables."""
