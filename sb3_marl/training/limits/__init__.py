"""``cost_limits``: a Lagrangian method for any algorithm, as in RCPO (Tessler et al. 2019, arXiv 1805.11074).

Agents learn from ``reward - multiplier * cost``. A multiplier rises while its limit is exceeded, and falls otherwise.
"""
