"""What reaches the networks: raw values for a user's extractor, and nothing of a hidden entity."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDQN, MADDPG, MAPPO, load, make_vec_env
from tests.deployment.actors import OFF, ON, check_module, game, shaken
from tests.games import UNIT
from tests.helpers import act, values_of

#: Written by the release before extractors got raw observations, and before hidden entities were blanked.
RELEASED = Path(__file__).parent.parent / "storage" / "fixtures" / "policies"
BOARD = Dict(ids=Box(0, 500, (4,), np.int64), height=Box(100, 200, (2,)), turn=Discrete(3))
HIDING = Dict(own=UNIT, boxes=Box(1, 5, (2, 2)), boxes_mask=MultiBinary(2))


class Spy(CombinedExtractor):
    def forward(self, observations):
        Spy.seen = observations
        return super().forward(observations) / 100


@pytest.mark.parametrize(("algorithm", "settings"), [(MAPPO, ON), (IDQN, OFF)])
def test_an_extractor_gets_what_sb3_would_give_it_also_after_loading(algorithm, settings, tmp_path):
    model = algorithm(
        "MlpPolicy", game(BOARD, Discrete(9)), policy_kwargs={"features_extractor_class": Spy}, **settings
    )
    model.learn(12).save(tmp_path / "model")
    board = {"ids": np.array([[0, 1, 2, 499]]), "height": np.float32([[100.5, 150]]), "turn": np.array([2])}
    expected = preprocess_obs(obs_as_tensor(board, th.device("cpu")), BOARD)
    for trained in (model, load(tmp_path / "model")):
        act(trained, {"c": board})
        th.testing.assert_close(Spy.seen, expected)
    model.actor_module("c")(obs_as_tensor(board, th.device("cpu")))
    th.testing.assert_close(Spy.seen, expected)


def test_an_extractor_can_ask_for_standardised_observations():
    options = {"features_extractor_class": Spy, "normalize_observations": True}
    MAPPO("MlpPolicy", game(BOARD, UNIT), policy_kwargs=options, **ON).learn(12)
    assert Spy.seen["height"].abs().max() < 5


def boxes(visible, hidden):
    return {"own": [0.5], "boxes": [[visible] * 2, [hidden] * 2], "boxes_mask": [1, 0]}


@pytest.mark.parametrize(
    ("algorithm", "policy", "mask_space", "settings"),
    [
        (MADDPG, "MlpPolicy", MultiBinary(2), OFF),
        (MAPPO, "MlpLstmPolicy", Box(0, 1, (2,), np.int8), ON),
        (MAPPO, "MlpPolicy", MultiBinary(2), ON | {"policy_kwargs": {"normalize_observations": False}}),
    ],
)
def test_a_flattening_policy_cannot_read_a_hidden_entity(algorithm, policy, mask_space, settings):
    model = shaken(algorithm(policy, game(Dict({**HIDING, "boxes_mask": mask_space}), UNIT), **settings))
    for answer in (act, values_of):
        usual, other_hidden, other_visible = (answer(model, {"a": boxes(*pair)}) for pair in ((2, 2), (2, 4), (4, 2)))
        assert usual == other_hidden != other_visible
    check_module(model, "b")


def test_each_stacked_frame_obeys_its_own_mask():
    model = MAPPO("MlpPolicy", VecFrameStack(make_vec_env(game(HIDING, UNIT)), 2), **ON)
    observation = model.env.reset()
    (key,) = model.roster.blocks[0].keys.values()
    layout = model.roster.blocks[0].observation.frame
    frames = [layout.pack(boxes(2, 3) | {"boxes_mask": mask})["vector"] for mask in ([1, 0], [0, 1])]
    observation[key][:] = np.concatenate(frames)
    read = model.policy.normalized(model.policy.tensors(model.roster.latest(observation))).vectors[0][0, :, 0]
    seen = [layout.unpack({"vector": frame.numpy()})["boxes"].tolist() for frame in read.chunk(2)]
    assert seen == [[[2, 2], [0, 0]], [[0, 0], [3, 3]]]


def test_a_released_model_picks_from_the_set_that_it_did(tmp_path):
    """Its action ``grab_big_boxes`` was scored from ``boxes``."""
    load(RELEASED / "two_sets").save(tmp_path / "again")
    observations = {"big_boxes": np.zeros((3, 3, 1)), "boxes": 1 - 2 * np.eye(3)[..., None]}
    for path in (RELEASED / "two_sets", tmp_path / "again"):
        assert act(load(path), observations)["grab_big_boxes"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["extractor", "flat_entities"])
def test_released_models_read_their_observations_as_they_did(name, tmp_path):
    expected = json.loads((RELEASED / "expected.json").read_text())[name]
    load(RELEASED / name).save(tmp_path / "again")
    for path in (RELEASED / name, tmp_path / "again"):
        action = act(load(path), {"a": expected["observation"]})["a"]
        assert action.tolist() == pytest.approx(expected["action"], abs=1e-6)
