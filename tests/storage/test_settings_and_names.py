"""What a model says of itself, also after ``load``: its settings, and the name of its env."""

import json
import sys
import zipfile

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, League, MixedTeams, load, make_vec_env
from sb3_marl.noise import GaussianNoise
from tests.families import action_for, each_of
from tests.games import THREE_LEVELS, Game, Signalling, noise, team
from tests.helpers import ROOT, rewrite, same_weights

SMALL = {"batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
REPLAY = SMALL | {"buffer_size": 99, "learning_starts": 8}


def game(*agents, action=THREE_LEVELS, **script):
    return Game(team(*agents, action=action), observe=noise, pay=lambda game, agent: game.rng.normal(), **script)


def reloaded(model, folder, **changes):
    model.save(folder / "model")
    return load(folder / "model", **changes)


@each_of(MADDPG, MASAC, QMIX, MAPPO)
def test_the_settings_build_a_model_that_learns_the_same(algorithm, make_model, tmp_path):
    def env():
        return game("a", "b", action=action_for(algorithm))

    model = make_model(env(), gamma=0.5, policy_groups={"both": ["a", "b"]}, replay={"train_freq": (1, "episode")})
    model.max_grad_norm = 0.01
    model.learn(18)
    for settings in (model.get_settings(), reloaded(model, tmp_path).get_settings()):
        assert same_weights(algorithm("MlpPolicy", env(), **settings).learn(18), model)
    model.get_settings()["policy_kwargs"]["net_arch"].append(3)
    assert model.policy_kwargs["net_arch"] == [16, 16]


class Patient(MADDPG):
    def __init__(self, policy, env, bonus=1.0, **settings):
        super().__init__(policy, env, gamma=0.999, **settings)
        self.bonus = bonus


def test_a_subclass_gets_its_own_arguments_and_not_those_that_it_fixes(tmp_path):
    loaded = reloaded(Patient("MlpPolicy", Game(), bonus=3.0, **REPLAY), tmp_path, tau=0.3)
    twin = Patient("MlpPolicy", Game(), **loaded.get_settings())
    assert (twin.bonus, twin.gamma, twin.tau, twin.buffer_size) == (3.0, 0.999, 0.3, 99)


@pytest.mark.filterwarnings("ignore:The limit on")
def test_the_settings_build_an_equal_contest(tmp_path):
    def env():
        return game("red_0", "red_1", "blue_0", "blue_1", "blue_2", inform=lambda game, agent: {"cost": game.t})

    by_agent = {"policy_groups": {"pair": ["blue_0", "blue_1"]}, "action_noise": {"red_*": GaussianNoise(0.3)}}
    by_agent["cost_limits"] = {"cost": {"red_*": 1.0, "blue_1": 2.0}}
    league = League(MADDPG, env(), seed=1, pool_size=3, **REPLAY, **by_agent)
    mixed = MixedTeams({"red_*": (IDQN, REPLAY), "blue_*": (IPPO, SMALL | {"n_steps": 6, "seed": 7})}, env(), seed=1)
    for contest, build in [(league, lambda **given: League(MADDPG, **given)), (mixed, MixedTeams)]:
        loaded = reloaded(contest.learn(12), tmp_path)
        twin = build(env=env(), **loaded.get_settings()).learn(12)
        assert loaded.env_name == "game"
        for agent in ("red_0", "blue_0"):
            assert same_weights(twin.model_for(agent)[0], contest.model_for(agent)[0])
    assert league.get_settings()["pool_size"] == 3
    league.model_for("red_0")[0].gamma = 0.1
    with pytest.raises(ValueError, match="The sides differ in gamma"):
        league.get_settings()


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (lambda: "batched/simple_spread", "batched/simple_spread"),
        (lambda: make_vec_env("tests.games:Game", 2), "tests.games:Game"),
        (lambda: gymnasium.make("CartPole-v1"), "CartPole-v1"),
        (Game, "game"),
        (CartPoleEnv, "CartPoleEnv"),
        (lambda: make_vec_env(Signalling), "Signalling"),
    ],
)
def test_a_checkpoint_records_its_envs_name(make_model, make_env, name, tmp_path):
    model = make_model(make_env())
    assert model.env_name == reloaded(model, tmp_path).env_name == name
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert json.loads(archive.read("data"))["env_name"] == name


def test_the_name_is_only_text_and_follows_the_latest_env(make_model, tmp_path):
    make_model(Game()).save(tmp_path / "model")
    path = rewrite(tmp_path / "model.zip", tmp_path / "named.zip", {"env_name": "this:s"})
    assert load(path).env_name == "this:s"
    assert "this" not in sys.modules
    assert load(path, Game()).env_name == "game"
    assert load(ROOT / "sb3_marl/zoo/pretrained/maddpg/simple_spread.zip").env_name is None
