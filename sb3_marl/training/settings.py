"""Moved to ``utils/settings.py``."""

from sb3_marl.utils.settings import (  # noqa: F401
    Setting,
    count,
    flag,
    number,
    one_of,
    optional,
    options,
    schedule,
    setting,
    settings_table,
)
