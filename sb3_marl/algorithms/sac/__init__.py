"""Soft actor-critics."""
