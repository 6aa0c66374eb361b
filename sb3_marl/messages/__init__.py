"""Learned messages between the actors of a side. A policy builds these parts if it has a ``message_size``.

    features ─┬─▶ speaker ─▶ message ─▶ to the agents that hear it
              │           └▶ query ──▶ attention over their messages ─┐
              └───────────────────────────────────────────────────────┴─▶ actor ─▶ action

Each further round repeats this, with what has been heard so far among the features.
"""
