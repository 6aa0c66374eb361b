"""``CnnPolicy`` on arrays of numbers that are no uint8 images."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, QMIX, load, make_vec_env
from tests.deployment.actors import check_module, shaken
from tests.games import Game, noise, one_shot, team
from tests.helpers import act, finite, same_weights, weights
from tests.helpers.networks import first_layer

VIEW = Box(0, 2, (13, 13, 5), np.float32)
GRIDS = {
    "magent": VIEW,
    "planes": Box(-5, 5, (2, 4, 3), np.int64),
    "board": Box(0, 1, (3, 3, 2), bool),
    "flags": MultiBinary([4, 3, 2]),
    "plain": Box(-1, 1, (4, 3), np.float64),
    "large": Box(-1, 1, (36, 36, 1)),
    "nested": Dict(health=Box(0, 1, ()), view=Box(0, 1, (4, 4, 2), np.uint8), mood=Discrete(3)),
    "blind": Box(-1, 1, (3,)),
}


def build(algorithm, env, policy="CnnPolicy", extractor=None, **settings):
    own = {"n_steps": 6, "n_epochs": 1} if algorithm is MAPPO else {"learning_starts": 6, "buffer_size": 50}
    options = {"net_arch": [16], "features_extractor_kwargs": {"cnn_output_dim": 16} | (extractor or {})}
    return algorithm(policy, env, policy_kwargs=options, seed=0, device="cpu", **{"batch_size": 6} | own | settings)


def game_of(space):
    return Game(team("a", "b", observed=space, action=Discrete(3)), observe=noise)


def input_channels(model):
    """Of the first convolution of each actor's CNN."""
    kernels = [tensor for name, tensor in weights(model).items() if name.startswith("actor.") and tensor.dim() == 4]
    return kernels[0].shape[1] if kernels else None


@pytest.mark.parametrize("algorithm", [MADDPG, MASAC, QMIX, MAPPO])
def test_every_family_trains_on_all_kinds_of_grid_and_survives_a_checkpoint(algorithm, tmp_path):
    game = Game({agent: (space, Discrete(3)) for agent, space in GRIDS.items()}, observe=noise)
    model = build(algorithm, game).learn(12)
    assert finite(model)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert same_weights(loaded, model)
    observations = game.reset()[0]
    assert act(loaded, observations) == act(model, observations)


@pytest.mark.parametrize(
    ("shape", "extractor", "n_channels"),
    [
        ((13, 13, 5), {}, 5),
        ((5, 13, 13), {}, 5),
        ((3, 3, 20), {}, 20),
        ((20, 3, 3), {}, 20),
        ((6, 7, 2), {}, 2),
        ((2, 6, 7), {}, 2),
        ((6, 7), {}, 1),
        ((6, 7, 20), {"channels_first": False}, 20),
        ((4, 4, 5), {"channels_first": True}, 4),
    ],
)
def test_finds_the_channels(shape, extractor, n_channels):
    assert input_channels(build(IDQN, game_of(Box(0, 1, shape)), extractor=extractor)) == n_channels


@pytest.mark.parametrize("channels_first", [False, True])
def test_the_cnn_gets_stacked_frames_as_channels_each_standardised_as_a_whole(channels_first):
    """The first channel is 0 or 1e-6, by row. The second is 1000 or 1004, by column."""
    rows, columns = np.indices((2, 4)) % 2
    grid = np.float32([1e-6 * rows, 1000 + 4 * columns])
    grid = grid if channels_first else np.moveaxis(grid, 0, -1)

    def game():
        return Game(team("a", observed=Box(0, 2000, grid.shape), action=Discrete(2)), 99, lambda game, agent: grid)

    def cnn_input(model, observation):
        seen = []
        convolution = next(module for module in model.policy.modules() if hasattr(module, "kernel_size"))
        convolution.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0].numpy()))
        act(model, {"a": observation})
        return seen[0]

    extractor = {"channels_first": channels_first}
    model = build(MAPPO, game(), extractor=extractor).learn(6)
    np.testing.assert_allclose(cnn_input(model, grid), [2 * rows - 1, 2 * columns - 1], atol=1e-4)

    model = build(MAPPO, VecFrameStack(make_vec_env(game, 1), 2), extractor=extractor).learn(6)
    seen = cnn_input(model, np.concatenate([0 * grid.ravel(), grid.ravel()]))
    assert [len(np.unique(channel)) for channel in seen] == [1, 1, 2, 2]
    assert np.array_equal(seen[2:] > seen[2:].min((1, 2), keepdims=True), [rows, columns])


@pytest.mark.parametrize(("name", "n_frames"), [("magent", 1), ("planes", 3), ("board", 1), ("nested", 1)])
def test_an_actor_module_acts_the_same(name, n_frames):
    env = make_vec_env(lambda: Game(team("a", "b", observed=GRIDS[name]), observe=noise), 1)
    model = build(MAPPO, env if n_frames == 1 else VecFrameStack(env, n_frames))
    check_module(shaken(model), "b")


def test_models_that_flattened_a_grid_still_do():
    for policy in ("MlpPolicy", "MultiInputPolicy", "MlpLstmPolicy"):
        assert input_channels(build(MAPPO, game_of(VIEW), policy)) is None
    model = build(MAPPO, game_of(Dict(eyes=Box(0, 255, (4, 4, 3), np.uint8), view=VIEW)))
    assert first_layer(model.policy.actor).weight.shape[-1] == 16 + 13 * 13 * 5


def test_learns_on_which_side_of_its_ally_an_enemy_stands():
    """Both stand anywhere, and the enemy's channel is in tiny units."""

    def draw(rng):
        side = rng.integers(2)
        row, column = rng.integers([0, 1], [5, 4])
        grid = np.zeros((5, 5, 2), np.float32)
        grid[row, column, 0] = 100
        grid[row, column + 2 * side - 1, 1] = 1e-6
        return grid, side

    def observe(game, agent):
        grid, side = draw(game.rng)
        if game.t == 0:
            game.side = side
        return grid

    def game():
        spaces = team("a", observed=Box(0, 100, (5, 5, 2)), action=Discrete(2))
        return one_shot(spaces, lambda game, agent: float(game.actions["a"] == game.side), observe=observe)

    settings = {"learning_rate": 0.003, "n_steps": 16, "n_epochs": 6, "batch_size": 64, "ent_coef": 0.01}
    model = build(MAPPO, make_vec_env(game, 8), **settings).learn(1024)
    rng = np.random.default_rng(1)
    grids, sides = zip(*(draw(rng) for _ in range(200)), strict=True)
    assert np.mean(act(model, {"a": np.array(grids)})["a"] == sides) > 0.95
