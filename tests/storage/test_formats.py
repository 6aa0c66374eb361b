"""Files of every format version open whole."""

import json

import pytest

from sb3_marl import IDQN, load
from sb3_marl.imitation import Demonstrations, GAILRewardWrapper
from tests.helpers import ONE, act, finite
from tests.helpers.buffers import stored
from tests.helpers.contests import pool_of
from tests.helpers.imitation import gail_loss
from tests.helpers.networks import first_layer
from tests.helpers.training import n_updates
from tests.storage.make_fixtures import (
    FOLDER,
    RELEASED_VERSIONS,
    answers,
    board,
    first_answers,
    first_moves,
    mixed_game,
    others,
    replayed_values,
    short_spread,
    spread,
    sum_of_weights,
    transitions,
)


@pytest.fixture(params=RELEASED_VERSIONS)
def folder(request):
    return FOLDER / f"v{request.param}"


def test_checkpoints_act_and_value_as_they_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    for name, numbers in expected.items():
        assert answers(load(folder / name)) == pytest.approx(numbers, abs=1e-4)
    assert answers(load(folder / "actors")) == pytest.approx(expected["mixed"][:-4], abs=1e-4)


def test_a_model_trains_on_with_its_buffer(folder):
    model = load(folder / "mixed", mixed_game())
    model.load_replay_buffer(folder / "buffer")
    assert stored(model).rewards.tolist() == [[1, 2, 3, 4, 5] * 4] * 4
    assert finite(model.learn(8, reset_num_timesteps=False))
    assert (model.num_timesteps, n_updates(model)) == (28, 5)


def test_a_run_resumes_in_the_middle_of_its_episodes(folder):
    model = load(folder / "resumable", spread())
    model.learn(20, reset_num_timesteps=False)
    assert [episode["l"] for episode in model.ep_info_buffer] == [25, 25]


def test_one_agents_actor_loads(folder):
    model = load(folder / "actors")
    expected = act(model, {"x": ONE})["x"]
    first_layer(model.actor, stack=-1).weight.data.zero_()
    assert act(model, {"x": ONE})["x"] != pytest.approx(expected)
    model.load_agent(folder / "agent", "x")
    assert act(model, {"x": ONE})["x"] == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", others())
def test_the_other_families_answer_as_they_did_and_resume(folder, name):
    make_env = others()[name][2]
    model = load(folder / name, make_env())
    assert first_answers(model, make_env()) == pytest.approx(
        json.loads((folder / "others.json").read_text())[name], abs=1e-4
    )
    updates = n_updates(model)
    assert model.learn(4, reset_num_timesteps=False).updater.n_updates > updates > 0


@pytest.mark.filterwarnings("error")
def test_a_recurrent_model_replays_its_stored_states_and_resumes(folder):
    model = load(folder / "recurrent", short_spread())
    assert replayed_values(model) == pytest.approx(json.loads((folder / "recurrent.json").read_text()), abs=1e-5)
    updates = n_updates(model)
    assert n_updates(model.learn(4, reset_num_timesteps=False)) > updates > 0


def test_demonstrations_and_discriminators_open(folder):
    ((observations, actions),) = Demonstrations.load(folder / "demonstrations").episodes[0].values()
    assert (observations.shape, actions.tolist()) == ((25, 12), [[0.25] * 5] * 25)
    loss = gail_loss(GAILRewardWrapper.load(folder / "gail", spread()), 4)
    assert loss == pytest.approx(json.loads((folder / "others.json").read_text())["gail"], abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["league", "mixed_teams"])
def test_a_contest_acts_as_it_did_and_resumes_in_the_middle_of_a_game(folder, name):
    expected = json.loads((folder / "contests.json").read_text())[name]
    contest = load(folder / name, board())
    assert first_moves(contest) == expected["moves"]
    assert sum_of_weights(contest) == pytest.approx(expected["weights"])
    if name == "league":
        assert [snapshot.number for snapshot in pool_of(contest).snapshots] == [1, 3]
    models = [contest.model_for(agent)[0] for agent in contest.agents]
    updates = list(map(n_updates, models))
    contest.learn(6, reset_num_timesteps=False)  # This fills the rollout only if its saved step has come back.
    assert all(n_updates(model) > before > 0 for model, before in zip(models, updates, strict=True))


def test_a_buffer_of_turns_holds_its_decisions(folder):
    model = IDQN("MlpPolicy", board(), gamma=0.5, buffer_size=24)
    model.load_replay_buffer(folder / "turns_buffer")
    expected = json.loads((folder / "contests.json").read_text())["turns_buffer"]
    assert {discount for row in expected["discounts"] for discount in row} == {0, 0.25}
    assert transitions(model) == expected
