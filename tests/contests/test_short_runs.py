"""Many short calls of ``learn`` train a contest as one long call does."""

import io

import pytest

from sb3_marl import IDQN, IPPO, MAPPO, League, MixedTeams, load, make_vec_env
from tests.games import THREE_LEVELS, Game, team
from tests.helpers import same_weights
from tests.helpers.contests import pool_of
from tests.helpers.training import n_updates

pytestmark = pytest.mark.filterwarnings("ignore:Nothing has been learned")

SMALL = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 16}
ROLLOUT = SMALL | {"n_steps": 8, "n_epochs": 1}
# Exploration that falls over a call of learn is not this file's subject.
REPLAY = SMALL | {"buffer_size": 400, "learning_starts": 32, "gradient_steps": 1, "exploration_initial_eps": 0.05}
POOL = {"snapshot_interval": 40, "pool_size": 2, "self_play": 0.3, "seed": 0}


def board():
    return make_vec_env("batched/tictactoe", 4)


@pytest.mark.parametrize("through_files", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: League(IPPO, board(), **POOL, **ROLLOUT),
        lambda: MixedTeams({"player_1": (IDQN, REPLAY), "player_2": (MAPPO, ROLLOUT)}, board(), seed=0),
    ],
    ids=["league", "mixed"],
)
def test_calls_that_are_shorter_than_a_rollout_and_a_snapshots_interval_add_up(build, through_files):
    unbroken = build().learn(140)
    pieced = build()
    for _ in range(5):
        pieced.learn(28)
        if through_files:
            pieced.save(file := io.BytesIO())
            pieced = load(file, board())
    for agent in unbroken.agents:
        assert n_updates(pieced.model_for(agent)[0]) > 0
        assert same_weights(pieced.model_for(agent)[0], unbroken.model_for(agent)[0])
    if isinstance(unbroken, League):
        numbers = [[snapshot.number for snapshot in pool_of(league).snapshots] for league in (pieced, unbroken)]
        assert numbers == [[1, 2], [1, 2]]


def test_a_file_can_leave_the_latest_steps_out():
    league = League(IDQN, board(), **POOL, **REPLAY).learn(44)
    sizes = []
    for exclude in (None, "buffers"):
        league.save(file := io.BytesIO(), exclude)
        loaded = load(file, board())
        sizes.append(loaded.replay_buffer["player_1"].size())
        assert len(pool_of(loaded).snapshots) == 1
    assert sizes == [88, 0]


@pytest.mark.parametrize(("n_workers", "wage", "sizes"), [(0, 1.0, [5, 5]), (0, 2.0, [2, 2]), (1, 2.0, [2, 2])])
def test_the_sides_steps_go_on_only_in_the_env_that_they_came_from(n_workers, wage, sizes):
    def paying(wage):
        return make_vec_env(lambda: Game(team("a", "b", action=THREE_LEVELS), pay=lambda *_: wage), n_workers=n_workers)

    MixedTeams({"a": (IDQN, REPLAY), "b": (IPPO, ROLLOUT)}, paying(1.0)).learn(3).save(file := io.BytesIO())
    contest = load(file, paying(wage)).learn(2)
    assert [contest.replay_buffer["a"].size(), contest.model_for("b")[0].rollout_buffer.pos] == sizes
