"""Files of SB3 and RL Zoo open without their code being run, and act as they did."""

import base64
import os
import pickle
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env as sb3_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_marl import DDPG, ITD3, MADDPG, CheckpointError, evaluate_agents, export_onnx, load, make_vec_env
from sb3_marl.cli import main
from sb3_marl.export.sb3_actors import SB3ActorModule
from sb3_marl.sb3_files.pickles import Rebuilder, describe
from sb3_marl.wrappers import FixedAgents
from tests.games import Game, noise, team
from tests.helpers import act, rewrite, same_weights, weights
from tests.helpers.experiments import modernized_sb3_weights

VECTOR, PUSH = Box(-3, 9, (3,)), Box(np.float32([-2, 0]), np.float32([1, 5]))
RL_ZOO = Path(os.environ.get("RL_ZOO_CHECKPOINTS", "missing"))


class Noise(gymnasium.Env):
    def __init__(self, observation_space=VECTOR, action_space=PUSH):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def sb3_model(name, env=None, policy="MlpPolicy", policy_kwargs=None, **settings):
    settings |= {"n_steps": 4} if name == "A2C" else {"n_steps": 4, "batch_size": 4} if name == "PPO" else {}
    settings |= {} if name in ("A2C", "PPO") else {"buffer_size": 50}
    options = {"net_arch": [8, 6]} | (policy_kwargs or {})
    model = getattr(sb3, name)(policy, env or Noise(), policy_kwargs=options, seed=0, **settings)
    for parameter in model.policy.parameters():
        parameter.data += 0.2 * th.randn_like(parameter)
    return model


def samples(space, count=12):
    space.seed(0)
    batched = gymnasium.vector.utils.batch_space(space, count)
    return batched.sample()


@pytest.mark.parametrize(
    ("name", "spaces", "options"),
    [
        ("DDPG", (VECTOR, PUSH), {}),
        ("TD3", (VECTOR, PUSH), {"policy_kwargs": {"activation_fn": th.nn.ELU, "net_arch": {"pi": [], "qf": [3]}}}),
        ("SAC", (VECTOR, PUSH), {"use_sde": True}),
        ("SAC", (Dict(a=VECTOR, b=Discrete(3)), PUSH), {"policy": "MultiInputPolicy"}),
        ("PPO", (MultiDiscrete([2, 3]), PUSH), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("PPO", (Box(0, 255, (3, 36, 36), np.uint8), MultiDiscrete([20, 30])), {"policy": "CnnPolicy"}),
        ("A2C", (VECTOR, MultiBinary(9)), {}),
        ("DQN", (VECTOR, Discrete(40)), {"policy_kwargs": {"activation_fn": th.nn.PReLU}}),
    ],
)
def test_a_file_of_the_installed_sb3_predicts_also_as_a_module(name, spaces, options, tmp_path):
    (theirs := sb3_model(name, Noise(*spaces), **options)).save(tmp_path / "model")
    seen, before = samples(spaces[0]), th.get_rng_state()
    ours = load(tmp_path / "model")
    assert th.equal(before, th.get_rng_state())
    assert (ours.algorithm_name, ours.observation_space, ours.action_space) == (name, *spaces)
    np.testing.assert_array_equal(act(ours, seen), act(theirs, seen))
    with th.no_grad():
        actions = SB3ActorModule(ours)(obs_as_tensor(seen, th.device("cpu"))).numpy()
    np.testing.assert_allclose(actions, act(theirs, seen), rtol=0, atol=1e-5)


def normalized_run(name, folder, observed=VECTOR, policy="MlpPolicy", **options):
    """In RL Zoo's layout."""
    env = VecNormalize(sb3_vec_env(lambda: Noise(observed)), **options)
    (model := sb3_model(name, env, policy).learn(8)).save(folder / "Noise-v0")
    (folder / "Noise-v0").mkdir()
    env.save(folder / "Noise-v0/vecnormalize.pkl")
    (folder / "Noise-v0/config.yml").write_text("!!python/object/apply:collections.OrderedDict\n- - [normalize, true]")
    return model, env


def test_statistics_come_from_the_runs_folder_or_an_argument(tmp_path):
    observed = Dict(a=VECTOR, b=VECTOR)
    theirs, env = normalized_run("PPO", tmp_path, observed, "MultiInputPolicy", norm_obs_keys=["b"], clip_obs=0.9)
    expected = act(theirs, env.normalize_obs(seen := samples(observed)))
    assert not np.allclose(expected, act(theirs, seen))
    np.testing.assert_array_equal(act(load(tmp_path), seen), expected)
    session = onnxruntime.InferenceSession(export_onnx(tmp_path, tmp_path / "actor"))
    np.testing.assert_allclose(session.run(None, {f"observation/{k}": seen[k] for k in seen})[0], expected, atol=1e-5)

    moved = (tmp_path / "Noise-v0/vecnormalize.pkl").rename(tmp_path / "stats.pkl")
    np.testing.assert_array_equal(act(load(tmp_path, vec_normalize=moved), seen), expected)
    with pytest.raises(CheckpointError, match=r"vecnormalize\.pkl is missing"):
        load(tmp_path)
    with pytest.raises(CheckpointError, match="trained under VecNormalize"):
        load((tmp_path / "Noise-v0.zip").rename(tmp_path / "alone.zip"))
    np.testing.assert_array_equal(act(load(tmp_path / "alone", vec_normalize="none"), seen), act(theirs, seen))


@pytest.mark.parametrize("observed", [Box(5, 9, (3,)), Box(-np.inf, np.inf, (3,), np.float64)])
def test_an_off_policy_file_is_refused_at_any_sign_of_missing_statistics(observed, tmp_path):
    sb3_model("TD3", VecNormalize(sb3_vec_env(lambda: Noise(observed)))).learn(4).save(tmp_path / "normalized")
    sb3_model("TD3", Noise(observed)).learn(4).save(tmp_path / "plain")
    with pytest.raises(CheckpointError, match="trained under VecNormalize"):
        load(tmp_path / "normalized")
    load(tmp_path / "plain")
    (tmp_path / "vec_normalize.pkl").touch()
    with pytest.raises(CheckpointError, match=r"does not tell whether.*vec_normalize\.pkl"):
        load(tmp_path / "plain")


@pytest.mark.parametrize(("name", "algorithm"), [("DDPG", DDPG), ("TD3", ITD3)])
def test_ddpg_and_td3_start_ours(name, algorithm, tmp_path):
    theirs, env = normalized_run(name, tmp_path)
    game = Game(team("a", "b", observed=VECTOR, action=PUSH), observe=noise)
    settings = {"policy_groups": "shared", "learning_starts": 2, "batch_size": 4, "learning_rate": 0.01}
    assert type(ours := load(tmp_path, game, **settings)) is algorithm
    seen = samples(VECTOR)
    expected = act(theirs, normalized := env.normalize_obs(seen))
    values = theirs.critic(th.tensor(normalized), th.tensor(theirs.policy.scale_action(expected)))[0].detach()
    np.testing.assert_allclose(ours.q_values({"b": seen}, {"b": expected})["b"], values[:, 0], atol=1e-5)

    before = weights(ours)
    ours.learn(20).save(tmp_path / "ours")
    assert not same_weights(before, ours)
    for model in (ours, load(tmp_path / "ours")):  # The actors wait for the critics, and the statistics stay.
        np.testing.assert_allclose(act(model, {"a": seen})["a"], expected, atol=1e-5)
    np.testing.assert_allclose(act(algorithm.load(tmp_path / "Noise-v0"), seen), expected, atol=1e-5)


def test_td3_without_a_delay_is_still_td3(tmp_path):
    sb3_model("TD3", policy_delay=1, target_policy_noise=0.3).save(tmp_path / "td3")
    assert load(tmp_path / "td3").algorithm_name == "TD3"
    ours = load(tmp_path / "td3", Noise())
    assert (type(ours), ours.policy_delay, ours.target_policy_noise) == (ITD3, 1, 0.3)


def test_what_cannot_go_on_learning_says_so(tmp_path):
    sb3_model("SAC").save(tmp_path / "sac")
    sb3_model("TD3").save(tmp_path / "td3")
    with pytest.raises(CheckpointError, match="only DDPG's and TD3's"):
        load(tmp_path / "sac", Noise())
    with pytest.raises(CheckpointError, match=r"DDPG\.load or ITD3\.load"):
        MADDPG.load(tmp_path / "td3")
    with pytest.raises(ValueError, match="agent 'a' has Box"):
        ITD3.load(tmp_path / "td3", Game())
    with pytest.raises(ValueError, match="does not fit these settings"):
        ITD3.load(tmp_path / "td3", policy_kwargs={"layer_norm": True})


def test_it_drives_an_agent(tmp_path):
    (theirs := sb3_model("SAC")).save(tmp_path / "model")
    game = Game(team("a", "b", observed=VECTOR, action=PUSH), observe=lambda game, agent: np.float32([game.t, 1, 2]))
    MADDPG("MlpPolicy", FixedAgents(game, {"b": tmp_path / "model"})).learn(3)
    np.testing.assert_allclose(game.actions_of("b"), act(theirs, np.float32([[t, 1, 2] for t in range(3)])), atol=1e-6)
    with pytest.raises(ValueError, match="cannot drive agent 'a'"):
        evaluate_agents(theirs, Game())

    masked = Game(
        team("a", observed=VECTOR, action=Discrete(2)), observe=noise, inform=lambda *_: {"action_mask": [0, 1]}
    )
    with pytest.raises(ValueError, match="cannot obey"):
        evaluate_agents(sb3_model("DQN", Noise(VECTOR, Discrete(2))), masked)


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_is_run(tmp_path):
    normalized_run("PPO", tmp_path)
    source, payload = tmp_path / "Noise-v0.zip", pickle.dumps(WritesAFile(tmp_path / "written"))
    entry = {":type:": "", ":serialized:": base64.b64encode(payload).decode()}
    load(rewrite(source, tmp_path / "unread.zip", {"lr_schedule": entry, "_last_original_obs": None}))
    within = {
        ":serialized:": base64.b64encode(pickle.dumps({"activation_fn": WritesAFile(tmp_path / "written")})).decode()
    }
    for data in ({key: entry} for key in ("policy_class", "policy_kwargs", "observation_space", "action_space")):
        with pytest.raises(CheckpointError):
            load(rewrite(source, tmp_path / "bad.zip", data))
    with pytest.raises(CheckpointError, match="activation_fn is stored as code"):
        load(rewrite(source, tmp_path / "bad.zip", {"policy_kwargs": within}))
    with pytest.raises(CheckpointError, match="more than tensors"):
        load(
            rewrite(
                source, tmp_path / "bad.zip", members={"policy.pth": pickle.dumps(WritesAFile(tmp_path / "written"), 2)}
            )
        )
    (tmp_path / "Noise-v0/vecnormalize.pkl").write_bytes(payload)
    with pytest.raises(CheckpointError, match="does not hold VecNormalize's statistics"):
        load(source)
    assert not (tmp_path / "written").exists()
    pickle.loads(payload).close()
    assert (tmp_path / "written").exists()


def test_a_class_that_is_stored_as_code_comes_from_custom_objects(tmp_path):
    class Doubled(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    (theirs := sb3_model("SAC", policy_kwargs={"features_extractor_class": Doubled})).save(tmp_path / "model")
    with pytest.raises(CheckpointError, match="custom_objects={'features_extractor_class'"):
        load(tmp_path / "model")
    ours = load(tmp_path / "model", custom_objects={"features_extractor_class": Doubled})
    np.testing.assert_array_equal(act(ours, seen := samples(VECTOR)), act(theirs, seen))


def test_a_pickle_that_repeats_its_parts_is_refused():
    nested = [0]
    for _ in range(40):
        nested = [nested, nested]
    with pytest.raises(CheckpointError, match="limit of 10,000 parts"):
        Rebuilder().value(describe(pickle.dumps(nested)))


def test_shared_layers_of_old_releases_go_before_both_sides():
    old = {"mlp_extractor.shared_net.0.weight": th.zeros(3, 2), "mlp_extractor.policy_net.0.weight": th.zeros(5, 3)}
    assert {name: len(tensor) for name, tensor in modernized_sb3_weights(old).items()} == {
        "mlp_extractor.policy_net.0.weight": 3,
        "mlp_extractor.value_net.0.weight": 3,
        "mlp_extractor.policy_net.2.weight": 5,
    }


def test_a_checkpoint_callbacks_statistics_are_found_and_another_envs_are_refused(tmp_path, capsys):
    env = VecNormalize(sb3_vec_env(Noise))
    theirs = sb3_model("SAC", env).learn(6, CheckpointCallback(6, tmp_path, save_vecnormalize=True))
    ours, seen = load(tmp_path / "rl_model_6_steps"), samples(VECTOR)
    np.testing.assert_array_equal(act(ours, seen), act(theirs, env.normalize_obs(seen)))
    sb3_model("SAC", Noise(Box(0, 1, (6,)))).save(tmp_path / "wider")
    assert main(["export", str(tmp_path / "wider"), "--vec-normalize", str(next(tmp_path.glob("*.pkl")))]) == 1
    assert "they have the shape (3,)" in capsys.readouterr().err


@pytest.mark.skipif(not RL_ZOO.is_dir(), reason="RL_ZOO_CHECKPOINTS names no copy of DLR-RM/rl-trained-agents")
@pytest.mark.parametrize(
    ("algo", "env", "least"),
    [
        ("ddpg", "Pendulum-v1", -190),
        ("ddpg", "MountainCarContinuous-v0", 93),
        ("ppo", "CartPole-v1", 500),
        ("ppo", "MountainCarContinuous-v0", 83),
        ("sac", "Pendulum-v1", -190),
    ],
)
def test_rl_zoos_checkpoints_reach_their_returns(algo, env, least, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    result = evaluate_agents(load(RL_ZOO / algo / f"{env}_1"), make_vec_env(env, 20), 20, seed=0)
    assert result.mean >= least
    assert main(["eval", "--algo", algo, "--env", env, "-f", str(RL_ZOO), "--episodes", "1"]) == 0
    assert f"{result.returns['agent_0'][0]:.1f}"[:-2] in capsys.readouterr().out
