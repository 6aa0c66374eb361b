"""Recording, building, saving and checking demonstrations."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from sb3_marl import MADDPG, CheckpointError, make_vec_env
from sb3_marl.imitation import Demonstrations, GAILRewardWrapper, Trajectory, behavior_cloning, record_demonstrations
from tests.games import LINE, UNIT, Game, clock, noise, team
from tests.helpers import act
from tests.helpers.imitation import expert_actions
from tests.samples import MENAGERIE

COLUMN = np.zeros((3, 1))


def test_records_each_agents_own_steps_in_the_envs_units():
    game = partial(Game, team("a", "b", action=Box(0, 50, (1,))), observe=clock, stays={"b": (2, 4)})
    demos = record_demonstrations(lambda seen: {a: 10 * o for a, o in seen.items()}, make_vec_env(game, 2), 3)
    assert len(demos) == 3
    for episode in demos.episodes:
        assert [part.ravel().tolist() for part in episode["a"]] == [[0, 1, 2, 3, 4], [0, 10, 20, 30, 40]]
        assert [part.ravel().tolist() for part in episode["b"]] == [[2, 3], [20, 30]]
    assert record_demonstrations(lambda seen: seen, game, 1, agents="b").agents == ["b"]


def test_every_space_goes_from_a_model_through_a_file_to_both_learners(tmp_path):
    game = Game(MENAGERIE | {("red", 0): (LINE, UNIT), 7: (LINE, UNIT)}, observe=noise)
    model = MADDPG("MultiInputPolicy", game, buffer_size=10, learning_starts=4, batch_size=4, device="cpu")
    demos = record_demonstrations(model, game, 2, seed=0)
    np.testing.assert_equal(demos.episodes[0]["nested"][1][0], [step[0] for step in game.actions_of("nested")[:5]])
    demos.save(tmp_path / "demos")
    np.testing.assert_equal(Demonstrations.load(tmp_path / "demos").episodes, demos.episodes)
    with np.load(tmp_path / "demos.npz", allow_pickle=False) as plain:
        assert any(plain[name].dtype == np.uint8 for name in plain if name.startswith("arrays"))
    model.set_env(GAILRewardWrapper(game, tmp_path / "demos", steps_per_update=8, batch_size=4, buffer_size=10))
    assert (
        behavior_cloning(model, tmp_path / "demos.npz", gradient_steps=1, batch_size=4).learn(8).updater.n_updates == 1
    )


def test_logged_arrays_may_differ_in_agents_and_lengths(tmp_path):
    steps = [{"x": [0.5], "mood": 1}, {"x": [0.25], "mood": 0}, {"x": [9.0], "mood": 0}]
    demos = Demonstrations([{"a": (steps, [2, 0])}, {"b": (np.ones(4), np.zeros(4)), "a": ([], [])}, {}])
    demos.save(tmp_path / "demos")
    expected = [{"a": ({"x": [[0.5], [0.25]], "mood": [1, 0]}, [2, 0])}, {"b": (np.ones(4), np.zeros(4))}, {}]
    np.testing.assert_equal(Demonstrations.load(tmp_path / "demos").episodes, expected)
    game = Game({"a": (Dict(x=LINE, mood=Discrete(2)), Discrete(3)), "b": (LINE, UNIT), "c": (LINE, UNIT)})
    model = MADDPG("MlpPolicy", game, buffer_size=10, seed=0, device="cpu")
    untaught = act(model, {"c": np.ones(1)})
    behavior_cloning(model, demos, gradient_steps=60, batch_size=16)
    assert [act(model, {"a": step})["a"] for step in steps[:2]] == [2, 0]
    assert act(model, {"b": np.ones(1)})["b"] == pytest.approx(0, abs=0.05)
    np.testing.assert_equal(act(model, {"c": np.ones(1)}), untaught)


def test_masks_and_terminations_are_recorded_and_survive_a_file_a_slice_and_a_copy(tmp_path):
    game = Game(
        team("a", "b", action=Discrete(3)),
        length=3,
        inform=lambda game, agent: {"action_mask": np.int8([1, game.t % 2, agent == "a"])},
        stays={"b": (0, 2)},
    )
    record_demonstrations(lambda seen: dict.fromkeys(seen, 0), game, 2).save(tmp_path / "demos")
    (episode,) = Demonstrations(copy.deepcopy(Demonstrations.load(tmp_path / "demos").episodes[1:])).episodes
    assert episode["a"].action_masks.tolist() == [[1, 0, 1], [1, 1, 1], [1, 0, 1]]
    assert episode["b"].action_masks.tolist() == [[1, 0, 0], [1, 1, 0]]
    assert episode["a"].terminated.tolist() == [False, False, False]
    assert episode["b"].terminated.tolist() == [False, True]


def test_a_player_whose_rival_ends_the_game_terminates_at_its_own_last_move():
    (episode,) = record_demonstrations("random", "batched/tictactoe", 1, seed=0).episodes
    assert len(episode) == 2
    for trajectory in episode.values():
        assert np.flatnonzero(trajectory.terminated).tolist() == [len(trajectory[1]) - 1]


def test_cloning_learns_nothing_against_an_action_from_steps_that_forbid_it():
    """The expert takes action 1 whenever it may, which is in one step out of four."""
    actions = [0, 0, 0, 1]
    masks = [[1, 0], [1, 0], [1, 0], [1, 1]]

    def clone(trajectory):
        model = MADDPG("MlpPolicy", Game(team("a", action=Discrete(2))), buffer_size=10, seed=0, device="cpu")
        behavior_cloning(model, [{"a": trajectory}], gradient_steps=40, batch_size=32, learning_rate=0.02)
        return act(model, {"a": np.ones(1)}, action_masks={"a": [1, 1]})["a"]

    assert clone(Trajectory(np.ones(4), actions, action_masks=masks)) == 1
    assert clone((np.ones(4), actions)) == 0
    with pytest.warns(UserWarning, match="agent 'a' takes an action that its mask forbids, first at its step 3"):
        assert clone(Trajectory(np.ones(4), actions, action_masks=[[1, 0]] * 4)) == 1


def test_the_space_tells_what_a_list_of_tuples_means():
    steps = [(0, 1), (0, 1)]
    game = Game({"a": (Box(0, 1, (2,)), Box(-1, 1, (2,))), "b": (LINE, Tuple([Discrete(2), Discrete(2)]))})
    env = GAILRewardWrapper(game, [{"a": (steps, steps), "b": ([0, 0], np.array(steps))}])
    assert expert_actions(env).tolist() == [[0, 1, 0, 1]] * 2


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ({"a": (COLUMN, COLUMN)}, "Got a dict. Pass a list of episodes"),
        ([], "hold no step"),
        ([{"a": COLUMN}], "agent 'a' in episode 0 is not a pair"),
        ([{"a": (COLUMN, COLUMN[:1])}], "3 observations and 1 actions of agent 'a' in episode 0"),
        ([{"a": (COLUMN, [0, np.nan, 0])}], "actions of agent 'a' in episode 0: row 1 holds NaN"),
        ([{"a": (["x", "y", "z"], COLUMN)}], "observations of agent 'a'.*not an array of numbers"),
        ([{"a": (COLUMN, COLUMN)}, {"a": (np.zeros((3, 2)), COLUMN)}], "agent 'a' has.*in one episode"),
        ([{"A": (COLUMN, COLUMN)}], "do not fit the env. It has no agent 'A'. Did you mean 'a'"),
        ([{"a": (np.zeros((3, 2)), COLUMN)}], r"observation of agent 'a' has shape \(2,\) where.*\(1,\)"),
        ([{"a": (COLUMN, np.zeros((3, 4)))}], r"action of agent 'a' has shape \(4,\)"),
        ([{"a": (COLUMN, COLUMN + 2)}], r"action of agent 'a' is \[2.0\], outside Box"),
        ([{"b": (COLUMN, [0, 5, 1])}], "action of agent 'b' holds 5, which is outside Discrete"),
        ([{"a": Trajectory(COLUMN, COLUMN, terminated=[0, 1])}], "terminated of agent 'a'.*each of its 3 actions"),
        ([{"a": Trajectory(COLUMN, COLUMN, terminated=[0, 0, 2])}], "only True and False"),
        ([{"a": Trajectory(COLUMN, COLUMN, action_masks=COLUMN)}], "'a' has action masks, but no discrete action"),
        ([{"b": Trajectory(COLUMN, [0, 0, 0], action_masks=np.ones((3, 5)))}], "agent 'b' must hold 2 flags"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(episodes, message):
    with pytest.raises(ValueError, match=message):
        GAILRewardWrapper(Game({"a": (LINE, UNIT), "b": (LINE, Discrete(2))}), episodes)


def test_a_damaged_file_or_one_of_another_kind_is_refused(tmp_path):
    Demonstrations([(COLUMN, COLUMN)]).save(tmp_path / "demos")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "demos.npz").read_bytes()[:-30])
    np.savez(tmp_path / "own", observations=COLUMN)
    MADDPG("MlpPolicy", Game(), buffer_size=1).save(tmp_path / "model")
    for name, message in (("cut", "damaged"), ("own", "not an sb3_marl demo"), ("model.zip", "sb3_marl checkpoint")):
        with pytest.raises(CheckpointError, match=message):
            Demonstrations.load(tmp_path / name)


def test_a_table_is_pointed_to_from_table_and_can_still_be_grouped_by_hand(tmp_path):
    table = pd.DataFrame({"episode": [0, 0, 1], "agent": ["a", "b", "a"], "x": [1, 2, 3], "push": [0, 0.5, 1]})
    table.to_csv(tmp_path / "logs.csv")
    for source in (table, [table], [{"a": table}], tmp_path / "logs.csv", str(tmp_path / "logs.csv")):
        with pytest.raises(ValueError, match=r"Demonstrations\.from_table"):
            GAILRewardWrapper(Game(), source)
    episodes = [
        {agent: (rows[["x"]], rows[["push"]]) for agent, rows in episode.groupby("agent")}
        for _, episode in table.groupby("episode")
    ]
    assert [episode["a"][0].tolist() for episode in Demonstrations(episodes).episodes] == [[[1]], [[3]]]
