"""Every kind of evaluation says so when an episode does not end."""

import pytest
from gymnasium.spaces import Discrete
from stable_baselines3.common import callbacks as sb3_callbacks

from sb3_marl import IPPO, League, evaluate_agents, make_vec_env, tournament
from sb3_marl.callbacks import EvalCallback
from sb3_marl.cli import main
from sb3_marl.experiments.baselines import Baseline
from tests.games import Game, team

pytestmark = pytest.mark.filterwarnings("error:An evaluation episode", "ignore:Nothing has been learned")


def game(length=200):
    return Game(team("a", "b", action=Discrete(2)), length, pay=lambda game, agent: game.rng.random())


def stand_still(observations):
    return dict.fromkeys(observations, 0)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("sb3_marl.training.scoring.eval_envs._LONG_EPISODE", 20)
    monkeypatch.setattr("sb3_marl.training.scoring.opposed_sides._MODEL_PLAY", (4, 10))
    monkeypatch.setattr("sb3_marl.training.scoring.opposed_sides._RANDOM_PLAY", (4, 10))


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda: evaluate_agents(stand_still, game(), 1),
        lambda: tournament({"still": stand_still, "random": "random"}, game(), 2),
        lambda: League(IPPO, game()).learn(1, EvalCallback(game(), eval_freq=1)),
        lambda: IPPO("MlpPolicy", game()).learn(1, sb3_callbacks.EvalCallback(make_vec_env(game), eval_freq=1)),
        lambda: IPPO("MlpPolicy", "Pendulum-v1").learn(1, EvalCallback("Pendulum-v1", eval_freq=1)),
        lambda: Baseline("still", stand_still).evaluation_return(make_vec_env(game), 1, 0, lambda: True),
    ],
    ids=["evaluate_agents", "tournament", "our callback", "SB3's callback", "one agent", "a plot's baseline"],
)
def test_the_cause_is_named(evaluate):
    with pytest.raises(UserWarning, match=r"not ended after 20 steps.*time limit"):
        evaluate()


def test_the_command_names_it_too(tmp_path):
    task = ["--algo", "ippo", "--env", f"{__name__}:game", "--env-kwargs", "length:21", "-f", str(tmp_path)]
    with pytest.warns(UserWarning, match="not ended after 20 steps"):
        main(["train", *task, "-params", "n_envs:1", "-n", "2", "--eval-freq", "2", "--eval-episodes", "1"])


def test_many_short_episodes_are_no_long_one():
    evaluate_agents(stand_still, game(15), 3)
    IPPO("MlpPolicy", game()).learn(1, EvalCallback(game(15), n_eval_episodes=3, eval_freq=1, verbose=0))
