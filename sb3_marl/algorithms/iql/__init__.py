"""Implicit Q-learning, which learns from logs."""
