"""Training runs on disk. Internal."""
