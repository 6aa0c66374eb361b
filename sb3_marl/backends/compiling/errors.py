"""Why an update is not compiled."""


class NotCompilableError(Exception):
    """Its message says why, and is shown to the user."""
