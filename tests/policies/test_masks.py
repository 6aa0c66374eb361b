"""Action masks, in ``info`` or in the observation."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from sb3_marl import IDQN, MADDPG, MASAC, QMIX, load
from tests.families import each_base, each_family, each_of
from tests.games import LINE, Game, team
from tests.helpers import ONE, act, finite


def allowed(game, agent):
    """Two of four actions, which move on at every step; none for an agent that is leaving."""
    return np.roll(np.int8([1, 1, 0, 0]), game.t) * (agent in game.agents)


def masked_game(where, mask=allowed, **script):
    if where == "info":
        return Game(team("a", "b", action=Discrete(4)), inform=lambda *args: {"action_mask": mask(*args)}, **script)
    observed = Dict(observation=LINE, action_mask=MultiBinary(4))
    return Game(
        team("a", "b", observed=observed, action=Discrete(4)),
        observe=lambda *args: {"observation": ONE, "action_mask": mask(*args)},
        **script,
    )


@each_family
@pytest.mark.parametrize("where", ["info", "observation"])
def test_warm_up_exploration_and_predict_obey_masks(make_model, where):
    game = masked_game(where, stays={"b": (1, 3)})
    model = make_model(game, replay={"learning_starts": 30}).learn(60)
    for phase in (game.history[:30], game.history[30:]):
        assert {(action - t) % 4 for t, actions in phase for action in actions.values()} == {0, 1}
    assert finite(model)
    for only, mask in enumerate(np.eye(4, dtype=np.int8)):
        observation = ONE if where == "info" else {"observation": ONE, "action_mask": mask}
        masks = {"a": mask} if where == "info" else None
        for deterministic in (True, False):
            assert model.predict({"a": observation}, deterministic=deterministic, action_masks=masks)[0] == {"a": only}


@each_base
def test_predict_refuses_a_forgotten_mask_also_after_loading(make_model, tmp_path):
    model = make_model(masked_game("info")).learn(12)
    model.save(tmp_path / "actors", exclude=["critic"])
    for trained in (model, load(tmp_path / "actors")):
        with pytest.raises(ValueError, match="'b' was trained with action masks.*action_masks"):
            trained.predict({"a": ONE, "b": ONE}, action_masks={"a": np.ones(4, np.int8)})
        trained.predict({"a": ONE}, action_masks={"a": np.ones(4, np.int8)})
        trained.predict(model.env.reset())
    make_model(Game(team("a", action=Discrete(4)))).learn(12).predict({"a": ONE})


@each_of(MADDPG, MASAC, IDQN, QMIX)
def test_targets_do_not_count_on_a_forbidden_action(solve, algorithm):
    """Only the first step allows action 3, whose reward is 1. Without the mask, its value would be 1 / (1 - 0.5)."""

    def mask(game, agent):
        return np.int8([1, 1, 1, game.t == 0])

    game = partial(masked_game, "info", mask, length=2, pay=lambda game, agent: float(game.actions[agent] == 3))
    model = solve(
        game, updates=90, gamma=0.5, n_steps=1, **({"ent_coef": 0.01} if issubclass(algorithm, MASAC) else {})
    )
    assert act(model, {"a": ONE}, action_masks={"a": np.ones(4, np.int8)}) == {"a": 3}
    assert model.q_values({"a": ONE, "b": ONE}, {"a": 3, "b": 3})["a"] == pytest.approx(1.0, abs=0.2)


@each_family
def test_each_part_of_a_multi_discrete_action_has_its_mask(make_model):
    mask = (np.int8([0, 1]), np.int8([0, 0, 1]))
    game = Game(team("a", action=MultiDiscrete([2, 3])), inform=lambda game, agent: {"action_mask": mask})
    make_model(game).learn(20)
    assert {tuple(action) for action in game.actions_of("a")} == {(1, 2)}


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 0, 0, 0], "forbids every action"), ([1, 1], "must hold 4 flags"), ([0, -np.inf, 0, 0], "only 1 for")],
)
def test_a_bad_mask_names_its_agent(make_model, mask, message):
    with pytest.raises(ValueError, match=f"action mask of agent 'a' at step 0.*{message}"):
        make_model(masked_game("info", lambda game, agent: np.array(mask))).learn(5)
