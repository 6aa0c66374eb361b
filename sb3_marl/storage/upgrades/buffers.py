"""The replay buffers, rollouts and GASIL episodes of earlier releases.

Version 1 linked each row to the next by that row's number, and kept discounted sums beside the steps' own rewards. Now
rows only hold flags, from which links and sums are worked out when they are read. Column names are spelled out here,
because they are those of the two file formats.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
_NEXT_ACTING = "next_observation/team.present"
_NEXT_WAITING = "next_observation/team.waiting"
_NO_ROW = _NOBODY = -1


def upgrade_replay(saved: dict[str, Any]) -> None:
    """In place: what a replay buffer's file holds, or a checkpoint's ``"replay_buffer"``."""
    old = saved["buffer"]
    bootstraps = old["bootstrap_terminal"]
    arrays = _with_flags(old["arrays"], old["position"], old["open_rows"], bootstraps)
    saved["lifetime_timesteps"] = saved.pop("num_timesteps")
    saved["steps_checksum"] = 0
    saved["buffer"] = {
        **{key: old[key] for key in ("position", "bootstrap_terminal", "largest_priority") if key in old},
        "arrays": arrays,
        "n_open_rows": len(old["open_rows"]),
        **_episodes_in_progress(old, arrays),
    }
    if "episodes" in saved:
        episodes = saved["episodes"]
        for kind in ("best", "recent"):
            episodes[kind] = [_with_flags(steps, 0, np.array([_NO_ROW]), bootstraps) for steps in episodes[kind]]
        episodes["gamma"] = None


def _with_flags(old: Arrays, position: int, open_rows: np.ndarray, bootstrap_terminal: bool) -> Arrays:
    """:param open_rows: for each env, its newest row, or -1 if nothing may be linked to that."""
    derived = ("following", "episode_starts", "returns", "steps_left")
    arrays = {name: array for name, array in old.items() if name not in derived and not name.startswith("decision_")}
    size = len(old["following"])
    if np.any((old["following"] < 0) | (old["following"] >= size)):
        raise ValueError("its links between steps point outside it")
    rows = np.arange(size)
    offsets = (old["following"] - rows) % max(size, 1)
    by_age = np.roll(rows, -position)
    newest = by_age[size - min(len(open_rows), size) :]
    n_envs = old["n_envs"] if "n_envs" in old else _numbers_of_envs(offsets, by_age, newest, len(open_rows))

    has_ended = old["terminated"] | old["truncated"]
    goes_on = ((old[_NEXT_ACTING] | old.get(_NEXT_WAITING, False)) & ~has_ended).any(axis=1)
    arrays["terminated"] = old["terminated"] & (not bootstrap_terminal)
    arrays["truncated"] = has_ended & ~arrays["terminated"]
    # A row had no link either where one agent was bootstrapped while the others went on.
    has_next_row = ((position - 1 - rows) % max(size, 1) >= n_envs) & (n_envs[(rows + n_envs) % max(size, 1)] == n_envs)
    arrays["continues"] = (offsets > 0) | (goes_on & arrays["truncated"].any(axis=1) & has_next_row)
    arrays["dones"] = (offsets == 0) & ~goes_on
    arrays["dones"][open_rows[open_rows != _NO_ROW]] = False
    return arrays | {"n_envs": n_envs, "next_step": offsets.astype(np.int32)}


def _numbers_of_envs(offsets: np.ndarray, by_age: np.ndarray, newest: np.ndarray, n_newest: int) -> np.ndarray:
    """A link is as long as there were envs. A row at neither end of one has the number of the next that is."""
    n_envs = offsets.astype(np.int32)
    linked = np.flatnonzero(offsets)
    n_envs[(linked + offsets[linked]) % max(len(offsets), 1)] = offsets[linked]
    n_envs[newest] = n_newest
    in_order = np.append(n_envs[by_age], 1)
    known = np.flatnonzero(in_order)
    n_envs[by_age] = in_order[known[known.searchsorted(np.arange(len(by_age)))]]
    return n_envs


def _episodes_in_progress(old: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    """Who has died in them, and where each agent is in a packed buffer."""
    decisions = old.get("open_decisions")
    lanes = old.get("lanes")
    n_envs = len(old["open_rows"])
    packing = None
    if lanes is not None:
        has_died = lanes["has_ended"]
        places = np.where(has_died, _NOBODY, lanes["places"])
        packing = {"groups": lanes["groups"], "widths": lanes["widths"], "places": places}
    elif decisions is not None:
        has_died = decisions["has_died"] & (decisions["rows"] != _NO_ROW)
    else:  # Nobody has waited, so whoever does not act next may be dead.
        has_died = ~arrays[_NEXT_ACTING][old["open_rows"]] & (old["open_rows"] != _NO_ROW)[:, None]
    timing = {
        "agents_wait": decisions is not None,
        "rewards_after_done": any(part["pays_the_dead"] for part in (decisions, lanes) if part is not None),
        "has_died": has_died if n_envs and len(has_died) == n_envs else None,
    }
    return {"timing": timing, "packing": packing}


def upgrade_rollout(rollout: dict[str, Any], settings: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
    """In place: the unfinished rollout of a checkpoint with these settings and this progress.

    A setting that was excluded from the file had its default.
    """
    arrays = rollout["arrays"]
    ends = arrays.pop("ends")
    starts = arrays.pop("starts")
    # The first release did not store who had timed out.
    arrays["truncated"] = arrays.pop("timed_out", arrays["final_values"] != 0)
    arrays["terminated"] = ends & ~arrays["truncated"]
    arrays["continues"] = ~np.concatenate([starts, progress["starts"].reshape(1, -1)])[1:] if len(starts) else starts
    # The ends of episodes and resets were not told apart. Every agent has a flag of its own at the former.
    arrays["dones"] = np.zeros_like(starts)
    arrays["n_envs"] = np.full(starts.shape, starts.shape[1], np.int32)

    states = rollout.pop("memories")
    is_recurrent = any(state.shape[-1] for state in states)
    length = settings.get("sequence_length", 16) if is_recurrent else 1
    kept = [state[: math.ceil(len(starts) / length)] for state in states if is_recurrent]
    rollout["rnn_states"] = {str(i): a.reshape(len(a) * a.shape[1], *a.shape[2:]) for i, a in enumerate(kept)}
    rollout["sequence_length"] = length
    rollout["declared"] = []
    rollout["leftover"] = None
    rollout["carried"] = rollout.get("carried") and _upgraded_carried(rollout["carried"], settings.get("gamma", 0.95))
    rollout["timing"] = {
        "agents_wait": False,
        "rewards_after_done": rollout.pop("pays_the_dead", False),
        "has_died": rollout.pop("is_dead", None),
    }


def _upgraded_carried(old: Mapping[str, Any], gamma: float) -> dict[str, Any]:
    """Only the sum of each open decision's rewards is known, so that counts as the reward of its first step."""
    n_decisions = len(old["steps"])
    ages = np.ones(n_decisions)
    if 0 < gamma < 1:
        ages = np.log(np.maximum(old["discounts"], np.finfo(np.float32).tiny)) / math.log(gamma)
    decisions = {
        **{name: old[name] for name in ("steps", "envs", "agents", "has_died")},
        "sequences": np.arange(n_decisions),
        "ages": ages.round().astype(np.int64),
        "rewards": old["rewards"].astype(np.float32)[:, None, None],
        "is_learned": np.zeros(n_decisions, bool),
    }
    states = old["sequences"]["memories"]
    rnn_states = {"0": states["actor_memory"], "1": states["critic_memory"]} if states else {}
    return {"decisions": decisions, "sequences": {"steps": old["sequences"]["steps"], "rnn_states": rnn_states}}
