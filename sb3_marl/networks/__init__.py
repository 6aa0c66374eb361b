"""Networks that run many agents at once. Internal."""
