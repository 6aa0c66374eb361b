"""The checks of ``check_algorithm``, and the games that they play. Internal."""
