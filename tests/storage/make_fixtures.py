"""Writes the files of the current format version: ``python -m tests.storage.make_fixtures``.

Run it when a new version is released, and add that to ``RELEASED_VERSIONS``. Its files are never written again.
"""

import json
from pathlib import Path

import numpy as np
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import (
    GASIL,
    IDQN,
    ITD3,
    MADDPG,
    MAPPO,
    MASAC,
    MATD3,
    QMIX,
    CounterfactualMADDPG,
    League,
    MixedTeams,
    make_vec_env,
)
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.imitation import GAILRewardWrapper, record_demonstrations
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.storage.archive import FORMAT_VERSION
from tests.games import UNIT, Game, noise
from tests.helpers import act
from tests.helpers.buffers import sample, stored
from tests.storage.make_run_fixtures import write_runs

RELEASED_VERSIONS = [1]
FOLDER = Path(__file__).parent / "fixtures"
SMALL = {"buffer_size": 24, "learning_starts": 8, "batch_size": 8, "seed": 0, "device": "cpu"}


def mixed_game():
    image = Box(0, 255, (4, 4, 1), np.uint8)
    spaces = {
        7: (Dict(eyes=image, rest=Tuple([Discrete(2, start=1), MultiBinary(2)])), MultiDiscrete([2, 3])),
        ("red", 0): (Box(-1, 1, (2,), np.float64), Box(np.float32([-2, 0]), np.float32([1, 5]))),
        "x": (UNIT, UNIT),
        "y": (UNIT, UNIT),
    }
    return Game(spaces, observe=noise, pay=lambda game, agent: game.t)


def spread():
    return make_vec_env("batched/simple_spread", 2, env_kwargs={"N": 2, "continuous_actions": True})


def answers(model):
    """Actions and values for fixed observations, as lists."""
    observations = {}
    for agent, (space, _) in model.roster.agent_spaces.items():
        layout = model.roster.locate(agent)[0].observation
        images = {name: np.full(shape, 99, np.uint8) for name, shape in layout.image_shapes.items()}
        observations[agent] = layout.unpack({"vector": np.linspace(0, 1, layout.size).round(), **images})
        assert space.contains(observations[agent])
    actions = model.predict(observations, deterministic=True)[0]
    values = model.q_values(observations, actions).values() if model.policy.can_train else ()
    return np.hstack([*actions.values(), *values]).tolist()


def write_maddpg_family(folder):
    mixed = MATD3(
        "MultiInputPolicy",
        mixed_game(),
        LinearSchedule(0.01, 0.001, 1.0),
        policy_groups={"pair": ["x", "y"]},
        action_noise={
            "x": NormalActionNoise(np.zeros(1), np.ones(1)),
            "y": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
            ("red", 0): GaussianNoise([0.1, 0.2]),
        },
        policy_kwargs={
            "net_arch": [4],
            "agent_index": True,
            "activation_fn": th.nn.Tanh,
            "features_extractor_kwargs": {"cnn_output_dim": 2},
            "optimizer_class": th.optim.SGD,
        },
        **SMALL,
    ).learn(20)
    pooled = MADDPG(
        "MlpPolicy",
        spread(),
        lambda progress: 0.01 * progress,
        action_noise=OrnsteinUhlenbeckNoise(decay=0.9),
        policy_kwargs={"net_arch": [4, 4], "pooled_critic": True, "layer_norm": True},
        **SMALL,
    ).learn(30)
    solo = ITD3(
        "MlpPolicy",
        "Pendulum-v1",
        policy_kwargs={"net_arch": [4, 4], "batch_norm": True, "late_actions": True},
        **SMALL,
    ).learn(20)

    mixed.save(folder / "mixed")
    mixed.save(folder / "actors", exclude=["critic"])
    mixed.save_replay_buffer(folder / "buffer")
    mixed.save_agent(folder / "agent", "x")
    pooled.save(folder / "resumable", include=["replay_buffer"])
    solo.save(folder / "solo")
    expected = {"mixed": answers(mixed), "resumable": answers(pooled), "solo": answers(solo)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def hide_and_seek():
    return make_vec_env("batched/hide_and_seek", 2, env_kwargs={"n_hiders": 1, "n_boxes": 1, "max_cycles": 4})


def short_spread():
    return make_vec_env("batched/simple_spread", 2, env_kwargs={"N": 2, "max_cycles": 4})


def demonstrations():
    return record_demonstrations(
        lambda seen: dict.fromkeys(seen, np.full(5, 0.25)), spread(), 1, agents="agent_1", seed=0
    )


def imitating():
    return GAILRewardWrapper(spread(), demonstrations(), net_arch=[4], batch_size=4, buffer_size=8, cloning_steps=2)


def others():
    """By file name: the algorithm, its policy, its env and its settings."""
    tiny, entities = {"net_arch": [4]}, {"net_arch": [2], "embedding_size": 2}
    replay = SMALL | {"policy_kwargs": tiny}
    return {
        "gasil": (
            GASIL,
            "MlpPolicy",
            short_spread,
            replay | {"n_suffixes": 1, "n_best_episodes": 1, "n_recent_episodes": 1},
        ),
        "credit": (CounterfactualMADDPG, "MlpPolicy", imitating, replay),
        "masac": (MASAC, "MlpPolicy", spread, replay | {"replay_buffer_class": PrioritizedReplayBuffer}),
        "qmix": (QMIX, "EntityPolicy", hide_and_seek, replay | {"policy_kwargs": entities | {"mixer_width": 2}}),
        "mappo": (
            MAPPO,
            "EntityLstmPolicy",
            hide_and_seek,
            {"n_steps": 4, "policy_kwargs": entities | {"lstm_hidden_size": 2}},
        ),
    }


def first_answers(model, env):
    env.seed(0)
    observation = env.reset()
    if isinstance(model, MAPPO):
        actions, values = model.predict_with_values(observation, deterministic=True)[:2]
    else:
        seen = {agent: model.roster.unpack(observation, agent) for agent in model.agents}
        actions, values = model.predict(observation, deterministic=True)[0], model.q_values(seen, act(model, seen))
    return np.hstack([actions.ravel(), *values.values()]).tolist()


def write_other_families(folder):
    expected = {}
    for name, (algorithm, policy, make_env, settings) in others().items():
        model = algorithm(policy, make_env(), **settings).learn(20)
        model.save(folder / name, include=model.extras)
        expected[name] = first_answers(model, make_env())
        if name == "credit":
            model.env.save(folder / "gail")
            expected["gail"] = model.env._trainer.measure(4)["loss"]
    demonstrations().save(folder / "demonstrations")
    (folder / "others.json").write_text(json.dumps(expected) + "\n")


def board():
    return make_vec_env("batched/tictactoe", 2)


def sum_of_weights(contest):
    models = [contest.model_for(agent)[0] for agent in contest.agents]
    return [sum(weights.abs().sum().item() for weights in model.policy.parameters()) for model in models]


def first_moves(model):
    return act(model, board().reset()).tolist()


def write_turns_and_contests(folder):
    """Each file is saved in the middle of a game, with decisions that are still open."""
    tiny = {"policy_kwargs": {"net_arch": [2]}, "learning_rate": 0.01}
    rollout = tiny | {"n_steps": 4, "n_epochs": 1}
    replay = tiny | {"buffer_size": 24, "learning_starts": 8, "batch_size": 8}
    contests = {
        "league": League(MAPPO, board(), self_play=0.3, pool_size=2, snapshot_interval=6, seed=0, **rollout),
        "mixed_teams": MixedTeams({"player_1": (IDQN, replay), "player_2": (MAPPO, rollout)}, board(), seed=0),
    }
    expected = {}
    for name, contest in contests.items():
        contest.learn(26).save(folder / name, include=["buffers"])
        expected[name] = {"moves": first_moves(contest), "weights": sum_of_weights(contest)}
    model = IDQN("MlpPolicy", board(), gamma=0.5, seed=0, **replay).learn(22)
    model.save_replay_buffer(folder / "turns_buffer")
    expected["turns_buffer"] = transitions(model)
    (folder / "contests.json").write_text(json.dumps(expected) + "\n")


def transitions(model):
    batch = stored(model)
    counted = batch.observations.counted
    return {"rewards": (batch.rewards * counted).tolist(), "discounts": (batch.discounts * counted).tolist()}


def write_recurrent(folder):
    """It is saved in the middle of its episodes, with its LSTMs' state there and in the buffer."""
    settings = SMALL | {"sequence_length": 4, "burn_in": 1, "td_lambda": 0.5}
    model = MASAC("MlpLstmPolicy", short_spread(), policy_kwargs={"net_arch": [2], "lstm_hidden_size": 2}, **settings)
    model.learn(22).save(folder / "recurrent", include=["replay_buffer"])
    (folder / "recurrent.json").write_text(json.dumps(replayed_values(model)) + "\n")


def replayed_values(model):
    batch = sample(model, 8)
    return (model.policy.critic[1](batch.observations, batch.actions) * batch.observations.counted).flatten().tolist()


if __name__ == "__main__":
    (FOLDER / f"v{FORMAT_VERSION}").mkdir(parents=True)
    write_maddpg_family(FOLDER / f"v{FORMAT_VERSION}")
    write_other_families(FOLDER / f"v{FORMAT_VERSION}")
    write_turns_and_contests(FOLDER / f"v{FORMAT_VERSION}")
    write_recurrent(FOLDER / f"v{FORMAT_VERSION}")
    write_runs(FOLDER / f"v{FORMAT_VERSION}")
