"""An env as some of its agents see it."""

import numpy as np
from gymnasium.spaces import Discrete

from sb3_marl.spaces.roster import ACTING, STATE, WAITING, Roster
from sb3_marl.spaces.views import AgentView
from tests.games import UNIT, team

#: Two env copies, with two stacked frames. Agent "c" has ended in the second.
WHOLE = Roster(team("a", "b", "c", action=Discrete(2)), n_frames=2, has_turns=True)
OBSERVATION = {
    ACTING: np.array([[1, 0, 0], [0, 1, 0]], bool),
    WAITING: np.array([[0, 1, 1], [1, 0, 0]], bool),
    "block0.vector": np.float32([[[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 10], [11, 12]]]),
    "block0.mask": np.array([[[1, 0], [1, 1], [1, 1]], [[1, 1], [0, 1], [1, 1]]], bool),
}


def test_like_sides_lie_end_to_end_with_the_others_stacked_frames_as_the_state():
    view = AgentView.of_sides(WHOLE, [("a",), ("b",)], sees_others=True)
    seen = view.observation(OBSERVATION)
    assert {key: array.shape[1:] for key, array in seen.items()} == {
        key: shape for key, (shape, _) in view.roster.fields.items()
    }
    assert seen["block0.vector"][:, 0].tolist() == [[1, 2], [7, 8], [3, 4], [9, 10]]
    assert seen[WAITING].ravel().tolist() == [0, 1, 1, 0]
    assert seen["block0.mask"][:, 0].tolist() == [[1, 0], [1, 1], [1, 1], [0, 1]]
    # The second env copy: "a" sees "b" and then "c", and "b" sees "c" and then "a".
    assert seen[STATE][[1, 3]].tolist() == [[1, 1, 9, 10, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 7, 8]]
    assert view.observation_at(OBSERVATION, np.array([0, 3]))["block0.vector"][:, 0].tolist() == [[1, 2], [9, 10]]

    actions = np.zeros((2, 3))
    view.write_actions(actions, np.array([0, 3]), np.array([[5], [6]]))
    assert actions.tolist() == [[5, 0, 0], [0, 6, 0]]
    assert view.actions(actions).ravel().tolist() == [5, 0, 0, 6]


def test_a_models_agents_that_play_nobody_are_absent():
    for model_agent, acting in (("a", [[1, 0, 0], [0, 0, 0]]), ("c", [[0, 0, 1], [0, 0, 0]])):
        seen = AgentView(WHOLE, [("a",)], WHOLE, (model_agent,)).observation_at(OBSERVATION, np.arange(2))
        assert seen[ACTING].tolist() == acting
        assert seen["block0.vector"][:, WHOLE.index[model_agent]].tolist() == [[1, 2], [7, 8]]


def test_a_view_of_one_block_has_the_arrays_of_the_others_too():
    whole = Roster(team("a") | team("b", observed=UNIT))
    seen = AgentView(whole, [("a",)], whole, ("a",)).observation_at(whole.blank((1,)), np.arange(1))
    assert seen.keys() == whole.fields.keys()
