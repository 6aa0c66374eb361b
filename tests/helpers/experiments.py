"""The insides of the experiments that tests reach."""

from sb3_marl import algorithms
from sb3_marl.experiments import tuning
from sb3_marl.storage.sb3 import reader


def modernized_sb3_weights(old_weights):
    return reader._modernized(old_weights)


def forget_registered_algorithms(monkeypatch):
    monkeypatch.setattr(algorithms, "_registered", {})


def shorten_wait_for_stale_lock(monkeypatch, seconds):
    monkeypatch.setattr(tuning, "_SECONDS_UNTIL_LOCK_IS_STALE", seconds)
