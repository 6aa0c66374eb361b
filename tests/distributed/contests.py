"""Leagues and mixed teams on two ranks. ``on_each_rank`` runs these checks along with its own."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete
from torch import distributed as dist

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, League, MixedTeams, load, make_vec_env
from sb3_marl.cli import main
from tests.games import Timetable, one_shot, team
from tests.helpers import ONE, act, capture_logs, same_weights
from tests.helpers.contests import snapshot_policies

SMALL = {"policy_kwargs": {"net_arch": [8]}, "learning_rate": 0.03, "batch_size": 16}
ROLLOUT = SMALL | {"n_steps": 4, "n_epochs": 2}
REPLAY = SMALL | {"buffer_size": 400, "learning_starts": 32, "gradient_steps": 1}
POOL = {"snapshot_interval": 24, "pool_size": 2, "self_play": 0.6}
SPACES = team("a", "b", action=Discrete(2))
BUILDERS = [
    lambda env, **run: League(IPPO, env, **POOL, **ROLLOUT, **run),
    lambda env, **run: League(IDQN, env, **POOL, **REPLAY, **run),
    lambda env, **run: MixedTeams({"*[a1]": (MAPPO, ROLLOUT), "*[b2]": (MADDPG, REPLAY)}, env, **run),
]


def models(contest):
    return [contest.model_for(agent)[0] for agent in contest.agents]


def assert_equal_on_all_ranks(contest):
    tensors = [parameter for model in models(contest) for parameter in model.policy.parameters()]
    if isinstance(contest, League):
        assert snapshot_policies(contest)
        tensors += [tensor for policy in snapshot_policies(contest) for tensor in policy.state_dict().values()]
    flat = th.cat([tensor.detach().flatten().double() for tensor in tensors])
    first = flat.clone()
    dist.broadcast(first, 0)
    assert th.equal(flat, first)


def check_contests_learn_what_only_one_rank_is_rewarded_for():
    """Rank 0's env rewards only a, for 1, and rank 1's only b, for 0. Each rank has other observations, too."""
    rank = dist.get_rank()

    def pay(game, agent):
        return float(agent == "ab"[rank] and game.actions[agent] == 1 - rank)

    game = partial(one_shot, SPACES, pay, observe=lambda game, agent: ONE * game.rng.normal(rank / 10))
    for build in BUILDERS:
        contest = build(make_vec_env(game, 8), seed=0, distributed=True)
        logs = capture_logs(contest)
        assert_equal_on_all_ranks(contest.learn(480))
        assert act(contest, dict.fromkeys("ab", 0 * ONE)) == {"a": 1, "b": 0}
        assert ("train.b/learning_rate" in logs) if rank == 0 else not logs


def check_sides_part_on_all_ranks_if_one_cannot_tell_them_apart():
    shows_side = dist.get_rank() == 0
    game = partial(
        Timetable, ["a", "b"], SPACES, observe=lambda game, a: ONE * (a == "b" and shows_side), has_turns=True
    )
    for build in BUILDERS[:2]:
        league = build(game(), distributed=True).learn(100)
        assert not same_weights(*models(league))
        assert_equal_on_all_ranks(league)
    league.snapshot_interval += dist.get_rank()
    with pytest.raises(ValueError, match=r"ranks differ in one of .*'snapshot_interval'"):
        league.learn(8)


def check_contests_resume_exactly():
    board = partial(make_vec_env, "batched/tictactoe", 2)
    for build in (BUILDERS[0], BUILDERS[2]):
        unbroken = build(board(), seed=0, distributed=True).learn(100)
        unbroken.save("contest", include=["buffers"])
        resumed = load("contest", board(), distributed=True)
        for contest in (unbroken, resumed):
            contest.learn(60, reset_num_timesteps=False)
        assert all(map(same_weights, models(resumed), models(unbroken)))

        # From a file of rank 0 alone, each rank goes on with games of its own.
        unbroken.save("contest")
        borrowed = load("contest", board(), distributed=True).learn(60)
        assert_equal_on_all_ranks(borrowed)
        boards = th.from_numpy(np.concatenate([array.ravel() for array in borrowed._last_obs.values()]))
        first = boards.clone()
        dist.broadcast(first, 0)
        assert th.equal(boards, first) == (dist.get_rank() == 0)

    unbroken.save_replay_buffer("contest_buffers")
    resumed.load_replay_buffer("contest_buffers")
    own, saved = (contest.replay_buffer["player_2"].arrays["actions"] for contest in (resumed, unbroken))
    np.testing.assert_array_equal(own, saved)
    assert len(list(Path().glob("contest*"))) == (2 if dist.get_rank() == 0 else 0)
    if dist.get_rank() == 0:
        assert not load("contest", board(), distributed=False).learn(8).distributed


def check_the_command_trains_and_resumes_a_league():
    settings = ["n_envs:2", "n_steps:4", "batch_size:16", "snapshot_interval:32"]
    train = ["train", "--algo", "league", "--env", "batched/tictactoe", "-n", "64", "-f", "leagues"]
    assert main([*train, "--eval-freq", "64", "--save-replay-buffer", "-params", *settings]) == 0
    assert main(["train", "--resume", "leagues/league/batched-tictactoe_1", "-n", "96"]) == 0
    files = Path("leagues").rglob("batched-tictactoe.zip")
    assert [len(snapshot_policies(load(file))) for file in files] == ([3] if dist.get_rank() == 0 else [])
