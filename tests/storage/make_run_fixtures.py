"""Writes the files of whole runs: packed, on two ranks, under a GAIL ensemble, and from the command line.

``make_fixtures`` calls it, once for each new format version. Files of released versions are never written again.
"""

import json
import os
import signal
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import torch as th
from gymnasium.spaces import Box

from sb3_marl import HAPPO, IDDPG, MADDPG, MAPPO, QMIX, load, make_vec_env
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.training.collector import Collector
from tests.distributed.launching import finished, torchrun
from tests.games import UNIT, Game, clock, team
from tests.helpers import act, values_of
from tests.helpers.buffers import stored
from tests.helpers.imitation import gail_trainer

TINY = {"policy_kwargs": {"net_arch": [4]}, "learning_rate": 0.01, "batch_size": 8, "seed": 0, "device": "cpu"}
REPLAY = TINY | {"buffer_size": 24, "learning_starts": 8}
MIXING = REPLAY | {"policy_kwargs": {"net_arch": [4], "mixer_width": 2}}
ROLLOUT = TINY | {"n_steps": 4, "n_epochs": 1}
#: The steps that the command is asked for, and the step at which Ctrl-C stops one of its runs.
COMMAND_STEPS = 40
STOPPED_AT = 28


def spread(continuous=False):
    return make_vec_env(
        "batched/simple_spread", 2, env_kwargs={"N": 2, "max_cycles": 4, "continuous_actions": continuous}
    )


def road():
    """Of 32 cars, two are present at a time. A car's reward is its number."""
    stays = {f"car_{number}": (99, 99) for number in range(32)} | {"car_3": (0, 2), "car_9": (0, 4), "car_30": (2, 4)}
    cars = team(*stays, observed=Box(-9, 9, (1,)), action=UNIT)
    return Game(cars, length=4, observe=clock, pay=lambda game, agent: float(agent[4:]), stays=stays)


def imitating():
    expert = record_demonstrations(lambda seen: dict.fromkeys(seen, np.full(5, 0.25)), spread(True), 4, seed=0)
    settings = {"net_arch": [4], "batch_size": 4, "buffer_size": 20, "steps_per_update": 2, "seed": 0}
    return GAILRewardWrapper(spread(True), expert, discriminators="ensemble", **settings)


#: By file name: the algorithm, its env and its settings.
MODELS = {
    "packed": (IDDPG, road, REPLAY | {"policy_groups": "shared"}),
    "happo": (HAPPO, spread, ROLLOUT),
    "qmix_mlp": (QMIX, spread, MIXING),
    "qmix_state": (QMIX, spread, MIXING | {"critic_scope": "state", "policy_groups": "shared"}),
    "ensemble_model": (MADDPG, imitating, REPLAY),
}
ON_TWO_RANKS = {"ranks_maddpg": (MADDPG, spread, REPLAY), "ranks_mappo": (MAPPO, spread, ROLLOUT)}


def answers(model):
    """Actions and values for three fixed observations of each agent. QMIX's values are its mixer's."""
    observations = {
        agent: np.sin(np.arange(3 * space.shape[0], dtype=np.float32) + index).reshape(3, -1)
        for index, (agent, (space, _)) in enumerate(model.roster.agent_spaces.items())
    }
    actions = act(model, observations)
    if model.policy.sharing.uses_state:
        state = np.cos(np.arange(3 * model.roster.state_size, dtype=np.float32)).reshape(3, -1)
        values = model.q_values(observations, actions, state)
    else:
        values = values_of(model, observations)
    return [round(float(number), 6) for array in (*actions.values(), *values.values()) for number in array.ravel()]


@th.no_grad()
def discriminator_logits(wrapper):
    """For the first observations of two fixed episodes, and actions of 0.5."""
    env = spread(True)
    env.seed(0)
    trainer = gail_trainer(wrapper)
    return trainer(env.reset(), np.full((2, trainer.roster.action_size), 0.5, np.float32)).flatten().tolist()


def stored_rewards(model):
    """Of the replay buffer, or of the rollout so far."""
    if isinstance(model, MAPPO):
        if model.rollout_buffer is None:  # A loaded model builds it when it goes on.
            model.learn(0, reset_num_timesteps=False)
        return model.rollout_buffer.arrays["rewards"][0].ravel().tolist()
    return stored(model).rewards.flatten().tolist()


def write_models(folder):
    expected = {}
    for name, (algorithm, make_env, settings) in MODELS.items():
        model = algorithm("MlpPolicy", make_env(), **settings).learn(22)
        model.save(folder / name, include=model.extras)
        expected[name] = answers(model)
        if name == "packed":
            model.save_replay_buffer(folder / "packed_buffer")
        if name == "ensemble_model":
            model.env.save(folder / "ensemble")
            expected["ensemble"] = discriminator_logits(model.env)
    return expected


def write_on_each_rank(folder):
    """Each model is saved in the middle of its episodes and of its rollout."""
    expected = {}
    for name, (algorithm, make_env, settings) in ON_TWO_RANKS.items():
        model = algorithm("MlpPolicy", make_env(), distributed=True, **settings).learn(44)
        model.save(folder / name, include=model.extras)
        expected[name] = {"answers": answers(model), "rewards": stored_rewards(model)}
    (folder / f"rank_{os.environ['RANK']}.json").write_text(json.dumps(expected) + "\n")


def write_run_folders(folder):
    """The first run has finished. Ctrl-C has stopped the second."""
    train = f"train --algo iddpg --env batched/simple_spread --env-kwargs N:2 max_cycles:4 -n {COMMAND_STEPS} -f runs"
    flags = "--seed 0 --device cpu --eval-freq 20 --eval-episodes 2 --save-freq 12"
    settings = "-params n_envs:2 buffer_size:40 learning_starts:8 batch_size:8"
    command = [*f"{train} {flags} {settings}".split(), "policy_kwargs:{net_arch: [2]}"]
    step = Collector.step

    def step_and_interrupt(collector):
        transition = step(collector)
        if collector.timestep == STOPPED_AT:
            signal.raise_signal(signal.SIGINT)
        return transition

    with chdir(folder):
        assert main(command) == 0
        with mock.patch.object(Collector, "step", step_and_interrupt):
            assert main(command) == 130
    runs = RunFolder.within(folder / "runs")
    return {run.path.name: [answers(load(file)) for file in (run.latest_save(), run.best_model)] for run in runs}


def write_runs(folder):
    expected = write_models(folder) | write_run_folders(folder)
    (folder / "runs.json").write_text(json.dumps(expected) + "\n")
    finished(torchrun("-m", __name__, folder))


if __name__ == "__main__":
    write_on_each_rank(Path(sys.argv[1]))
