"""The insides of the experiments that tests reach."""

from sb3_marl import algorithms
from sb3_marl.advice import profiles
from sb3_marl.experiments import histories, tuning
from sb3_marl.sb3_files import reader


def modernized_sb3_weights(old_weights):
    return reader._modernized(old_weights)


def forget_registered_algorithms(monkeypatch):
    monkeypatch.setattr(algorithms, "_registered", {})


def shorten_random_play(monkeypatch, enough_steps, most_steps):
    monkeypatch.setattr(profiles, "_ENOUGH_STEPS", enough_steps)
    monkeypatch.setattr(profiles, "_MOST_STEPS", most_steps)


def allow_no_episode_longer_than_usual(monkeypatch):
    monkeypatch.setattr(histories, "_STEPS_ALWAYS_ALLOWED", 1)


def shorten_wait_for_stale_lock(monkeypatch, seconds):
    monkeypatch.setattr(tuning, "_SECONDS_UNTIL_LOCK_IS_STALE", seconds)
