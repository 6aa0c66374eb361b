"""The checks that two ranks run side by side. Starting ranks takes seconds, so one launch runs them all."""

import copy
import gc
import json
import os
import sys
import time
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from torch import distributed as dist

from sb3_marl import GASIL, HAPPO, IDDPG, IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, load, make_vec_env
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.backends.distributed.rendezvous import connect
from sb3_marl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from sb3_marl.cli import main
from sb3_marl.extend import OnPolicyLearner
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.spaces.layouts import VECTOR
from tests.distributed.contests import (  # noqa: F401  They run with this module's own checks.
    check_contests_learn_what_only_one_rank_is_rewarded_for,
    check_contests_resume_exactly,
    check_sides_part_on_all_ranks_if_one_cannot_tell_them_apart,
    check_the_command_trains_and_resumes_a_league,
)
from tests.games import UNIT, Game, Timetable, team
from tests.helpers import same_weights, weights
from tests.helpers.backends import n_graphs, without_kernels
from tests.helpers.buffers import Road
from tests.helpers.networks import first_layer
from tests.storage.make_fixtures import FOLDER
from tests.storage.make_run_fixtures import ON_TWO_RANKS, answers, stored_rewards

TINY = {"net_arch": [8]}
LINEAR = {"policy_kwargs": {"net_arch": []}}
QUICK = {"learning_starts": 16, "batch_size": 8, "buffer_size": 500, "policy_kwargs": TINY}
QUICK_PPO = {"n_steps": 6, "batch_size": 8, "n_epochs": 2, "policy_kwargs": TINY}


class WholeBuffer(ReplayBuffer):
    def draw_rows(self, count, rng):
        return np.arange(self.size())


def game_of(rank, algorithm, deaths=True, sparse=False):
    """The two ranks' games have other observations and rewards, and only in rank 1's do b and c die.

    :param sparse: rank 0's game gives no rewards at all.
    """
    scale = rank if sparse else 1
    action = Discrete(3) if issubclass(algorithm, IDQN) else UNIT
    return Game(
        team("a", "b", "c", observed=Box(-np.inf, np.inf, (2,)), action=action),
        length=4,
        observe=lambda game, agent: np.float32([game.t + 3 * rank, np.sin(game.t * ord(agent))]),
        pay=lambda game, agent: scale * ((1 + rank) * np.cos(game.t) + 0.3 * float(np.sum(game.actions[agent]))),
        stays={"b": (0, 1), "c": (0, 3)} if rank and deaths else {},
    )


def equal_on_all_ranks(model):
    flat = th.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])
    first = flat.clone()
    dist.broadcast(first, 0)
    return th.equal(flat, first)


def largest_difference_from_one_process(algorithm, deaths=True, sparse=False, **settings):
    """One process with both games, against a rank with each. Noise is constant, so both see the same samples.

    Plain SGD shows a wrong scale of the gradient, which Adam would hide.
    """
    settings = {"learning_rate": 0.005, "seed": 0, "policy_groups": {"ab": ["a", "b"]}} | settings
    settings["policy_kwargs"] = TINY | {"optimizer_class": th.optim.SGD}
    if issubclass(algorithm, OnPolicyLearner):
        settings |= {"n_steps": 8, "batch_size": 16, "n_epochs": 3}
        n_timesteps = 16 if algorithm is HAPPO else 48  # HAPPO's later orders depend on the minibatches' shuffles.
    else:
        settings |= {"learning_starts": 0, "train_freq": 4, "gradient_steps": 1, "replay_buffer_class": WholeBuffer}
        settings |= {"buffer_size": 100, "action_noise": None}
        if issubclass(algorithm, IDQN):
            settings |= {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
        n_timesteps = 48
    game = partial(game_of, algorithm=algorithm, deaths=deaths, sparse=sparse)
    games = map(game, range(2))
    alone = algorithm("MlpPolicy", make_vec_env(lambda: next(games), 2), **settings)
    together = algorithm("MlpPolicy", game(dist.get_rank()), distributed=True, **settings)
    at_first = weights(alone)
    with (
        mock.patch("torch.rand", lambda *shape, generator: th.ones(*shape) * 0.5),
        mock.patch("torch.randn", lambda *shape, generator: th.ones(*shape) * 0.3),
    ):
        alone.learn(n_timesteps)
        together.learn(n_timesteps)
    assert together.num_timesteps == n_timesteps
    assert together.updater.n_updates == alone.updater.n_updates > 0
    expected = weights(alone)
    assert max((expected[name] - at_first[name]).abs().max() for name, _ in alone.policy.named_parameters()) > 1e-3
    found = weights(together)
    return max(
        float((found[name].double() - expected[name].double()).abs().max())
        for name in expected
        if not name.endswith("sums")
    )


def check_two_ranks_make_the_update_of_one_process():
    cases = [(algorithm, {}) for algorithm in ALGORITHMS.values() if algorithm is not GASIL]
    cases += [(MADDPG, {"max_grad_norm": 0.05}), (MAPPO, {"target_kl": 1e-5, "learning_rate": 0.2})]
    cases += [(MAPPO, {"deaths": False})]  # The ranks then exchange no counts.
    cases += [(MADDPG, {"sparse": True})]  # Rank 0's own rewards would bound all values to 0.
    for algorithm, settings in cases:
        difference = largest_difference_from_one_process(algorithm, **settings)
        print(f"{algorithm.__name__} {settings}: {difference:.1e}")
        assert difference < 1e-5, (algorithm, settings, difference)


def check_unlike_episodes_keep_the_ranks_in_step():
    rank = dist.get_rank()
    unlike_lengths = partial(Game, length=3 + 9 * rank, pay=lambda game, agent: game.rng.normal())
    unlike_turns = partial(Timetable, ["a", "b", "ab"] if rank else ["ab", *[*"a" * 20], "ab"], has_turns=True)
    unlike_crowds = partial(Road, late_rush=14 * rank)
    unlike_costs = partial(unlike_lengths, inform=lambda game, agent: {"cost": 1 + rank})
    demos = record_demonstrations("random", unlike_lengths(), 2)

    def under_gail():
        return GAILRewardWrapper(unlike_lengths(), demos, cloning_steps=2)

    with_batch_norm = {"policy_kwargs": TINY | {"batch_norm": True}}
    for algorithm, policy, env, settings in [
        (GASIL, "MlpPolicy", unlike_lengths, QUICK | {"ramp_episodes": 1}),
        (MADDPG, "MlpPolicy", unlike_lengths, QUICK | {"train_freq": (2, "episode")} | with_batch_norm),
        (MASAC, "MlpPolicy", unlike_turns, QUICK | {"replay_buffer_class": PrioritizedReplayBuffer}),
        (MADDPG, "MlpLstmPolicy", unlike_turns, QUICK | {"sequence_length": 4, "td_lambda": 0.5}),
        (MADDPG, "MlpPolicy", under_gail, QUICK),
        (MADDPG, "MlpPolicy", unlike_costs, QUICK | {"cost_limits": {"cost": 99}}),
        (IDDPG, "MlpPolicy", unlike_crowds, QUICK | {"policy_groups": "by_role"}),
        (IPPO, "MlpPolicy", unlike_crowds, QUICK_PPO | {"policy_groups": "by_role", "target_kl": 1.0}),
        (HAPPO, "MlpPolicy", unlike_turns, QUICK_PPO | {"n_steps": 3, "batch_size": 2}),
        (IPPO, "MlpLstmPolicy", unlike_turns, QUICK_PPO | {"sequence_length": 2, "batch_size": 2}),
    ]:
        model = algorithm(policy, env(), distributed=True, **settings)
        before = weights(model)
        model.learn(48)
        assert not same_weights(before, model)
        assert equal_on_all_ranks(model), algorithm


def check_ranks_learn_from_their_own_logs_and_go_on_online():
    game = partial(Game, length=3 + dist.get_rank(), pay=lambda game, agent: game.rng.normal())
    model = MADDPG("MlpPolicy", record_demonstrations("random", game(), 2), distributed=True, **QUICK)
    before = weights(model)
    model.learn_offline(4).set_env(game())
    assert not same_weights(before, model)
    assert equal_on_all_ranks(model.learn(48))


@mock.patch("sb3_marl.buffers.sequences.BYTES_PER_DRAW", 10_000)
def check_ranks_draw_alike_while_only_one_packs_its_rollout():
    """More packed minibatches than plain ones fit into a draw, whose advantages the ranks standardise together."""
    settings = QUICK_PPO | {"policy_groups": "by_role", "n_steps": 10, "batch_size": 2, "n_epochs": 1}
    model = IPPO("MlpPolicy", Road(late_rush=14 * dist.get_rank()), distributed=True, **settings).learn(20)
    assert (len(model.updater.metrics["value_loss"]) < len(model.agents)) == (dist.get_rank() == 0)
    assert equal_on_all_ranks(model)


@without_kernels()
def check_compiled_ranks_learn_what_each_sees_half_of():
    """Rank 0 only ever sees -1, where action 0 is rewarded. Rank 1 only sees 1, where action 2 is."""
    rank = dist.get_rank()
    for algorithm, settings in [(IDQN, QUICK | {"gradient_steps": 1}), (IPPO, QUICK_PPO | {"n_steps": 16})]:
        game = Game(
            team("a", action=Discrete(3)),
            length=1,
            observe=lambda game, agent: np.float32([2 * rank - 1]),
            pay=lambda game, agent: float(game.actions[agent] == 2 * rank),
        )
        model = algorithm("MlpPolicy", game, 0.1, distributed=True, compile=True, seed=0, **settings | LINEAR)
        with warnings.catch_warnings(action="error"):
            model.learn(160)
        actions, _ = model.predict({"a": np.float32([[-1], [1]])}, deterministic=True)
        assert actions["a"].tolist() == [0, 2], algorithm
        assert n_graphs(model)
        assert equal_on_all_ranks(model)


@without_kernels()
def check_compiled_ranks_make_the_eager_updates():
    """Midway, rank 1 alone has to trace again, and later it alone cannot compile."""
    is_second = dist.get_rank() == 1

    def change_the_layout(model):
        weight = first_layer(model.policy.actor).weight
        weight.data = weight.data.mT.contiguous().mT

    def trained(algorithm, compile, settings):
        options = {"policy_kwargs": TINY | {"optimizer_kwargs": {"eps": 1e-2}}, "policy_groups": "shared"}
        env = game_of(dist.get_rank(), algorithm)
        model = algorithm("MlpPolicy", env, 0.03, distributed=True, compile=compile, seed=0, **settings | options)
        with warnings.catch_warnings(action="error"):
            return model.learn(48, ChangeAt(32, change_the_layout if is_second else id))

    for algorithm, settings in [
        (MADDPG, QUICK | {"gradient_steps": 1, "max_grad_norm": 0.1}),
        (MAPPO, QUICK_PPO | {"n_steps": 8, "n_epochs": 6, "target_kl": 1e-3}),
    ]:
        eager, compiled = (trained(algorithm, compile, settings) for compile in (False, True))
        assert compiled.updater.n_updates == eager.updater.n_updates < 18
        th.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-4)
        assert n_graphs(compiled) == 1 + is_second
        assert equal_on_all_ranks(compiled)

    if is_second:
        first_layer(compiled.policy.actor).weight.register_hook(th.clone)
    with pytest.warns(UserWarning, match="has a hook" if is_second else "another rank has no graph"):
        assert equal_on_all_ranks(compiled.learn(16))


@without_kernels()
def check_compiled_ranks_train_while_only_one_packs_its_batches():
    settings = QUICK | LINEAR | {"policy_groups": "by_role", "gradient_steps": 1, "learning_starts": 48}
    model = IDDPG("MlpPolicy", Road(late_rush=14 * dist.get_rank()), distributed=True, compile=True, **settings)
    with warnings.catch_warnings(action="error"):
        model.learn(56)
    assert (len(model.updater.metrics["q"]) < len(model.agents)) == (dist.get_rank() == 0)
    assert n_graphs(model)
    assert equal_on_all_ranks(model)


def check_each_rank_has_its_own_episodes_and_noise():
    for seed in (0, None):
        th.manual_seed(0)
        np.random.seed(0)
        env = make_vec_env("batched/simple_spread", 2, seed=0)
        model = MADDPG("MlpPolicy", env, distributed=True, seed=seed, **QUICK)
        starts = env.reset()
        key = model.roster.blocks[0].keys[VECTOR]
        own = th.tensor([*starts[key][:, 0, 2], model.rng.random()], dtype=th.float64)
        both = [th.zeros_like(own), th.zeros_like(own)]
        dist.all_gather(both, own)
        assert len(th.cat(both).unique()) == 6


class StopAt(BaseCallback):
    def __init__(self, timestep):
        super().__init__()
        self.timestep = timestep

    def _on_step(self):
        return self.num_timesteps < self.timestep


def check_one_ranks_callback_stops_all():
    model = MAPPO("MlpPolicy", Game(), distributed=True, **QUICK_PPO)
    model.learn(1000, StopAt(18) if dist.get_rank() == 1 else None, progress_bar=True)
    assert model.num_timesteps == 18


def spread(algorithm, **changes):
    settings = QUICK_PPO if algorithm is MAPPO else QUICK
    return algorithm("MlpPolicy", make_vec_env("batched/simple_spread", 2), seed=0, **settings | changes)


def check_exact_resume_with_no_shared_folder():
    for algorithm in (MAPPO, MADDPG, QMIX):
        unbroken = spread(algorithm, distributed=True).learn(120)
        first_part = spread(algorithm, distributed=True).learn(120, StopAt(84))
        first_part.save(algorithm.__name__, include=first_part.extras)
        assert Path(f"{algorithm.__name__}.zip").exists() == (dist.get_rank() == 0)
        resumed = load(algorithm.__name__, make_vec_env("batched/simple_spread", 2), distributed=True)
        resumed.learn(120 - 84, reset_num_timesteps=False)
        assert same_weights(resumed, unbroken), algorithm
        assert same_weights(copy.deepcopy(resumed), resumed)
    with pytest.raises(FileNotFoundError, match="On rank 0: There is no checkpoint"):
        MAPPO.load("missing", distributed=True)


def check_sb3s_checkpoints_hold_each_ranks_buffer():
    model = spread(MADDPG, distributed=True).learn(40, CheckpointCallback(10, ".", save_replay_buffer=True))
    fresh = spread(MADDPG, distributed=True)
    fresh.load_replay_buffer("rl_model_replay_buffer_40_steps.pkl")
    assert np.array_equal(fresh.replay_buffer.arrays["actions"][:20], model.replay_buffer.arrays["actions"][:20])


def check_a_file_of_fewer_ranks_goes_on():
    for algorithm in (MAPPO, MADDPG):
        plain = spread(algorithm).learn(42)
        plain.save("plain", include=plain.extras)
        model = algorithm.load("plain", make_vec_env("batched/simple_spread", 2), distributed=True)
        model.learn(40, reset_num_timesteps=False)
        assert model.num_timesteps == 82
        assert equal_on_all_ranks(model)
        positions = th.as_tensor(model.collector.observation()[model.roster.blocks[0].keys[VECTOR]][0, 0, 2:4])
        other = positions.clone()
        dist.broadcast(other, 0)
        assert th.equal(positions, other) == (dist.get_rank() == 0)


def check_a_released_file_gives_each_rank_its_part():
    expected = json.loads((FOLDER / f"v1/rank_{dist.get_rank()}.json").read_text())
    for name, (_, make_env, _) in ON_TWO_RANKS.items():
        model = load(FOLDER / "v1" / name, make_env(), distributed=True)
        assert answers(model) == pytest.approx(expected[name]["answers"], abs=1e-4)
        assert stored_rewards(model) == pytest.approx(expected[name]["rewards"])
        before = weights(model)
        assert model.learn(4, reset_num_timesteps=False).num_timesteps == 48
        assert not same_weights(before, model)
        assert equal_on_all_ranks(model)


class ChangeAt(BaseCallback):
    def __init__(self, timestep, change):
        super().__init__()
        self.timestep = timestep
        self.change = change

    def _on_step(self):
        if self.num_timesteps == self.timestep:
            self.change(self.model)
        return True


def swap_two_agents(model):
    weight = first_layer(model.policy.actor).weight
    weight.data.copy_(weight.data.flip(0))


def forget_the_moments(model):
    for optimizer in model.updater.optimizers.values():
        optimizer.state.clear()


def check_parameters_set_on_rank_0_reach_all():
    is_first = dist.get_rank() == 0
    for algorithm in (MAPPO, MADDPG):
        trained = spread(algorithm, distributed=True).learn(24).get_parameters()
        on_all, on_first = (spread(algorithm, distributed=True) for _ in range(2))
        on_all.set_parameters(trained)
        if is_first:
            on_first.set_parameters(trained)
        assert same_parameters(on_first.learn(0), on_all.learn(0))
        assert equal_on_all_ranks(on_first.learn(24))

    for algorithm, settings, step, change in [
        (MAPPO, {}, 48, swap_two_agents),
        (MAPPO, {}, 48, forget_the_moments),
        (MADDPG, {"gradient_steps": 1}, 28, swap_two_agents),
        (MADDPG, {"gradient_steps": 1}, 28, forget_the_moments),
        (MADDPG, {"gradient_steps": 1}, 28, lambda model: model.updater.hold_actors(2)),
    ]:
        on_all, on_first = (spread(algorithm, distributed=True, **settings) for _ in range(2))
        on_all.learn(step, ChangeAt(step, change))
        on_first.learn(step, ChangeAt(step, change) if is_first else None)
        assert same_parameters(on_first, on_all), (algorithm, change)


def same_parameters(first, second):
    return all(map(th.equal, first.policy.parameters(), second.policy.parameters()))


def check_a_setting_changed_on_one_rank_is_refused():
    def set_betas(model):
        model.actor.optimizer.param_groups[0]["betas"] = (0.5, 0.9)

    for change, subject in [
        (lambda model: setattr(model, "learning_rate", 0.5), "values of learning_rate"),
        (lambda model: setattr(model, "lr_schedule", lambda _: 0.5), "values of lr in the optimiser"),
        (lambda model: setattr(model, "tau", 0.5), "values of tau"),
        (set_betas, "values of betas in the optimiser 'actor'"),
        (lambda model: first_layer(model.actor).requires_grad_(False), "networks, or frozen weights"),
    ]:
        model = spread(MADDPG, distributed=True)
        with pytest.raises(ValueError, match=f"different {subject}"):
            model.learn(48, ChangeAt(32, change) if dist.get_rank() == 1 else None)
        assert equal_on_all_ranks(model)


def train_command(folder):
    settings = ["n_envs:4", "n_steps:25", "batch_size:50", "n_epochs:1"]
    train = ["train", "--algo", "mappo", "--env", "batched/simple_reference", "--seed", "0", "-n", "4000"]
    return [*train, "-f", str(folder), "--save-freq", "600", "--eval-freq", "2000", "-params", *settings]


def check_the_command_trains():
    assert main(train_command("unbroken")) == 0


def check_a_users_group_needs_no_backend_for_the_cpu():
    """A group that only takes GPU tensors, as NCCL's does."""
    place = {"rank": dist.get_rank(), "world_size": 2}
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", store=dist.FileStore("../store", 2), **place)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(th.zeros(1))
    assert spread(MAPPO, distributed=True).learn(24).updater.n_updates
    dist.destroy_process_group()


def check_ranks_that_share_a_gpu_all_take_gloo():
    """Only rank 1's machine has too few GPUs for its two ranks."""
    rank = int(os.environ["RANK"])
    for n_gpus, backend in [(2 - rank, "gloo"), (2, "cpu:gloo,cuda:nccl")]:
        with (
            mock.patch.object(th.cuda, "device_count", return_value=n_gpus),
            mock.patch.object(dist, "is_nccl_available", return_value=True),
            mock.patch.object(dist, "init_process_group") as init_process_group,
        ):
            connect(on_gpus=True)
        assert init_process_group.call_args.args == (backend,)


def check_mistakes_are_named():
    rank = int(os.environ["RANK"])
    with pytest.raises(ValueError, match="different numbers of env copies"):
        MAPPO("MlpPolicy", make_vec_env(Game, 1 + rank), distributed=True)
    with pytest.raises(ValueError, match="different values of n_epochs"):
        MAPPO("MlpPolicy", Game(), distributed=True, n_epochs=1 + rank)
    model = spread(MADDPG, distributed=True)
    with pytest.raises(ValueError, match="different timesteps"):
        model.learn(10 + 10 * rank)
    saves_alone = None if rank else CheckpointCallback(2, ".", save_replay_buffer=True)
    with pytest.raises(RuntimeError, match="rank 0 to save a buffer, rank 1 to go on training"):
        model.learn(20, saves_alone)
    model = HAPPO("MlpPolicy", Game(), distributed=True, **QUICK_PPO)
    model.updater.agreed = lambda order: sorted(order, reverse=bool(rank))
    with pytest.raises(RuntimeError, match="stepping different optimisers"):
        model.learn(12)


def check_a_rank_that_leaves_is_reported():
    model = MAPPO("MlpPolicy", Game(), distributed=True, **QUICK_PPO)
    if dist.get_rank() == 0:
        with pytest.raises(
            RuntimeError, match=r"Rank 0 cannot exchange messages .* torch says: .*(?i:connection|closed)"
        ):
            model.learn(100)


if __name__ == "__main__":
    MAPPO("MlpPolicy", Game(), distributed=True)  # It sets up the process group.
    gc.freeze()  # The collector need not walk the imported modules again and again.
    folder = Path(sys.argv[1], f"rank_{dist.get_rank()}")
    folder.mkdir()
    with chdir(folder):
        for name, check in list(globals().items()):
            if name.startswith("check_") and any(word in name for word in sys.argv[2:] or [name]):
                start = time.process_time()
                check()
                print(f"passed: {name}, in {time.process_time() - start:.1f} s", flush=True)
