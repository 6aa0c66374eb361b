"""Sides that play against each other: mixed teams, leagues and tournaments."""
