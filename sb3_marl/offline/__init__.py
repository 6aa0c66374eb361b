"""Judges a team from logs alone."""
