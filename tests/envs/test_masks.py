"""No action is sent that the env has marked as illegal, wherever and however it marks that."""

import io

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_marl import IPPO, check_env, evaluate_agents, load, make_vec_env
from sb3_marl.spaces.layouts import ActionLayout
from tests.envs.forms import THREE, seen
from tests.games import LINE

NOT_ONE = np.int8([1, 0, 1])


class Lone(gymnasium.Env):
    """``extras(t)`` goes in the info, or in the observation beside what its space declares."""

    observation_space = LINE

    def __init__(self, extras=lambda t: {}, place="info", action_space=THREE):
        self.extras, self.place, self.action_space = extras, place, action_space
        self.played = []

    def look(self):
        if self.place == "info":
            return seen(self.t), self.extras(self.t)
        return {"observation": seen(self.t), **self.extras(self.t)}, {}

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.look()

    def step(self, action):
        self.played.append((self.t, action))
        self.t += 1
        observation, info = self.look()
        return observation, 0.0, False, self.t == 5, info


class Duo(ParallelEnv):
    """Two agents that see the same. Only the first one's actions count. A shared info holds the extras by agent."""

    metadata, possible_agents = {}, ["a", "b"]

    def __init__(self, lone, shared_info=False):
        self.lone, self.shared_info = lone, shared_info

    def observation_space(self, agent):
        return self.lone.observation_space

    def action_space(self, agent):
        return self.lone.action_space

    def infos(self, info):
        if self.shared_info:
            return {key: dict.fromkeys("ab", value) for key, value in info.items()}
        return dict.fromkeys("ab", info)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        observation, info = self.lone.reset()
        return dict.fromkeys("ab", observation), self.infos(info)

    def step(self, actions):
        *results, info = self.lone.step(actions["a"])
        return *(dict.fromkeys("ab", result) for result in results), self.infos(info)


class Tuples(gymnasium.Wrapper):
    """The same pair with Tuple spaces. It has a list of infos, or one info with a list under each key."""

    def __init__(self, lone, shared_info=False):
        super().__init__(lone)
        self.observation_space = spaces.Tuple([lone.observation_space] * 2)
        self.action_space = spaces.Tuple([lone.action_space] * 2)
        self.shared_info = shared_info

    def infos(self, info):
        return {key: [value] * 2 for key, value in info.items()} if self.shared_info else [info] * 2

    def reset(self, seed=None, options=None):
        observation, info = self.env.reset()
        return [observation] * 2, self.infos(info)

    def step(self, actions):
        *results, info = self.env.step(actions[0])
        return *([result] * 2 for result in results), self.infos(info)


FORMS = {
    "one agent": lambda lone: lone,
    "parallel": Duo,
    "parallel, shared info": lambda lone: Duo(lone, shared_info=True),
    "tuples": Tuples,
    "tuples, shared info": lambda lone: Tuples(lone, shared_info=True),
}


def random_actions(env, lone, from_step=0, n_episodes=8):
    evaluate_agents("random", env, n_episodes, seed=0)
    return [action for t, action in lone.played if t >= from_step]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["info", "observation"])
def test_masks_are_obeyed_under_each_name(form, place):
    for name, value in [
        ("action_mask", NOT_ONE),
        ("action_masks", [True, False, True]),
        ("actionMask", NOT_ONE),
        ("valid_action_mask", NOT_ONE),
        ("avail_actions", [1, 0, 1]),
        ("available_actions", NOT_ONE.astype(float)),
        ("legal_moves", [2, 0]),
        ("valid_actions", np.array([0, 2, -1])),
        ("legal_actions", {0: None, 2: None}),
    ]:
        lone = Lone(lambda t, name=name, value=value: {name: value}, place)
        assert set(random_actions(FORMS[form](lone), lone, n_episodes=4)) == {0, 2}, name


@pytest.mark.parametrize("form", FORMS)
def test_masks_that_reset_does_not_give_are_obeyed(form):
    lone = Lone(lambda t: {"action_mask": NOT_ONE} if t else {})
    assert set(random_actions(FORMS[form](lone), lone, from_step=1)) == {0, 2}


@pytest.mark.parametrize("stock", [False, True])
def test_one_agents_masks_that_come_too_late_are_refused_before_the_next_action(stock):
    lone = Lone(lambda t: {"legal_actions": [0, 2]} if t == 3 else {})
    with pytest.raises(ValueError, match="make_vec_env" if stock else r"in the info of every reset\(\)"):
        evaluate_agents("random", DummyVecEnv([lambda: lone]) if stock else lone, 1)
    assert lone.played[-1][0] == 2


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("action_mask", NOT_ONE),
        ("action_mask", lambda: NOT_ONE),
        ("get_action_mask", lambda agent: NOT_ONE),
        ("valid_action_mask", lambda: NOT_ONE),
        ("get_legal_moves_mask", lambda: NOT_ONE),
        ("get_avail_actions", lambda: NOT_ONE),
    ],
)
def test_other_methods_and_attributes_are_obeyed(name, source):
    lone = Lone()
    setattr(lone, name, source)
    assert set(random_actions(lone, lone)) == {0, 2}
    with pytest.raises(ValueError, match=f"{name}.*make_vec_env"):
        random_actions(DummyVecEnv([lambda: lone]), lone)


@pytest.mark.parametrize("form", [*FORMS, "SB3's VecEnv"])
def test_what_is_no_mask_forbids_nothing(form):
    lone = Lone(lambda t: {"mask": NOT_ONE, "valid_actions": 7, "illegal_moves": 0, "invalid_actions": [1] * (t % 3)})
    lone.get_valid_moves = lambda agent: [0, 1]
    lone.legal_moves = lambda: ["up", "down"]
    lone.legal_actions = [0]
    lone.get_action_mask_for = lambda board: NOT_ONE
    env = FORMS[form](lone) if form in FORMS else DummyVecEnv([lambda: lone])
    assert set(random_actions(env, lone)) == {0, 1, 2}


def test_the_checker_names_the_methods_that_are_not_read_as_masks():
    lone = Lone()
    assert "Not read as" not in str(check_env(lone, 5, verbose=False))
    lone.legal_moves = lambda: [0]
    assert "Not read as action masks: 'legal_moves'" in str(check_env(lone, 5, verbose=False))


@pytest.mark.parametrize("form", ["one agent", "parallel"])
@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(("more", "allowed"), [({"agent_id": "a"}, {0, 2}), ({}, {0, 1, 2}), ({"foes": 1}, {0, 1, 2})])
def test_a_bare_mask_is_only_obeyed_in_tianshous_form(form, is_declared, more, allowed):
    lone = Lone()
    if is_declared:
        lone.observation_space = spaces.Dict(obs=LINE, mask=spaces.MultiBinary(3))
    elif not more.get("agent_id"):
        form = "parallel"  # One agent without masks is SB3's, which takes no undeclared dict.
    lone.look = lambda: ({"obs": seen(0), "mask": NOT_ONE, **more}, {})
    assert set(random_actions(FORMS[form](lone), lone)) == allowed


def test_a_saved_team_obeys_the_observation_keys_that_it_was_built_with():
    lone = Lone()
    lone.observation_space = spaces.Dict(obs=LINE, avail_actions=spaces.MultiBinary(3))
    observations = {"a": {"obs": seen(0), "avail_actions": NOT_ONE}}
    model = IPPO("MlpPolicy", Duo(lone), seed=0)
    model.save(new := io.BytesIO())
    model.roster.mask_keys = []  # Files of the releases have no such entry.
    model.save(old := io.BytesIO())
    for file, allowed in [(new, {0, 2}), (old, {0, 1, 2})]:
        load(file).save(again := io.BytesIO())
        loaded = load(again)
        assert {loaded.predict(observations)[0]["a"] for _ in range(40)} == allowed


@pytest.mark.parametrize("is_nested", [False, True])
def test_one_flag_for_each_bit_is_refused_since_it_has_two_meanings(is_nested):
    space = spaces.Dict(bits=spaces.MultiBinary(3)) if is_nested else spaces.MultiBinary(3)
    lone = Lone(lambda t: {"action_mask": {"bits": NOT_ONE} if is_nested else NOT_ONE}, action_space=space)
    with pytest.raises(ValueError, match="may be set.*must be. Give two flags for each bit"):
        random_actions(Duo(lone), lone)
    assert lone.played == []


def test_the_masks_of_the_observation_and_the_info_both_count():
    class Both(Lone):
        def look(self):
            return {"observation": seen(0), "action_mask": NOT_ONE}, {"action_mask": [0, 1, 1], "legal_moves": ["e4"]}

    lone = Both()
    assert set(random_actions(lone, lone)) == {2}


@pytest.mark.parametrize(
    ("extras", "place", "n_actions", "message"),
    [
        ({"legal_moves": ["e2e4"]}, "info", 3, "'legal_moves', which holds neither.*Put an 'action_mask'"),
        ({"legal_moves": [0, 1]}, "info", 2, "could be flags or a list of actions"),
        ({"avail_actions": [1, 0]}, "info", 3, "'avail_actions', which must hold 3 flags"),
        ({"invalid_action_mask": NOT_ONE}, "info", 3, "may mean either thing"),
    ],
)
def test_a_mask_that_cannot_be_read_is_refused(extras, place, n_actions, message):
    lone = Lone(lambda t: extras, place, spaces.Discrete(n_actions))
    with pytest.raises(ValueError, match=message):
        random_actions(Duo(lone), lone)
    assert lone.played == []


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Dict(verb=THREE, force=spaces.Box(0, 1), aim=THREE), {"verb": NOT_ONE, "force": None, "aim": None}),
        (spaces.Tuple([spaces.Box(0, 1), spaces.MultiDiscrete([3, 2])]), (None, (NOT_ONE, np.int8([0, 1])))),
        (spaces.Dict(both=spaces.Tuple([THREE, spaces.MultiBinary(3)])), {"both": (NOT_ONE, np.int8([0, 1, 2]))}),
        (spaces.MultiDiscrete([[3], [3]]), ((NOT_ONE,), (np.int8([0, 1, 0]),))),
    ],
)
@pytest.mark.parametrize("form", ["one agent", "parallel"])
def test_a_mask_allows_what_gymnasiums_sample_draws_under_it(space, mask, form):
    layout = ActionLayout(space)

    def choices(actions):
        return {pair for action in actions for pair in enumerate(layout.pack(action)[layout.n_continuous :])}

    space.seed(0)
    lone = Lone(lambda t: {"action_mask": mask}, action_space=space)
    assert choices(random_actions(FORMS[form](lone), lone)) == choices(space.sample(mask) for _ in range(40))


@pytest.mark.parametrize("name", ["action_mask", "legal_moves"])
def test_predict_and_the_checker_take_a_mask_beside_the_declared_observation(name):
    env = Duo(Lone(lambda t: {name: [0, 0, 1]}, "observation"))
    assert check_env(env, verbose=False).errors == []
    model = IPPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    assert [model.predict(env.reset()[0])[0] for _ in range(5)] == [{"a": 2, "b": 2}] * 5


def test_a_list_of_infos_without_tuple_spaces_is_told_to_use_them():
    env = Tuples(Lone())
    env.observation_space, env.action_space = LINE, THREE
    with pytest.raises(ValueError, match=r"a list of 2 infos.*spaces.Tuple\(\[space\] \* 2\)"):
        make_vec_env(env)
