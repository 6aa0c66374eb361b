"""On an accelerator, every algorithm takes the steps that it takes on the CPU.

Each test runs on a simulated accelerator, and on any real one that the machine has.
"""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import stable_baselines3
import torch as th

from sb3_marl import ITD3, MADDPG, MAPPO, MASAC, QMIX, load, make_vec_env
from sb3_marl.buffers import on_device
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from sb3_marl.spaces.layouts import leaves_of, nest
from tests.accelerator import Accelerator, graph_on_device
from tests.families import CASES, STATE, Masked
from tests.helpers import act, capture_logs, finite, same_weights, weights
from tests.helpers.backends import without_kernels
from tests.helpers.buffers import sample
from tests.storage.make_fixtures import FOLDER, answers


@pytest.fixture(params=["simulated", "cuda", "mps"])
def accelerator(request):
    """A context in which its ``device`` can be used. The simulation is slow, so work for the CPU stays outside."""
    if request.param == "simulated":
        return Accelerator()
    if not getattr(th, request.param).is_available():
        pytest.skip(f"needs {request.param}")
    return nullcontext(SimpleNamespace(device=th.device(request.param)))


def build(algorithm, policy, env, device, settings=None, policy_kwargs=None):
    own = {"n_steps": 8, "n_epochs": 1} if algorithm is MAPPO else {"learning_starts": 8, "buffer_size": 50}
    policy_kwargs = {"net_arch": [8, 8]} | (policy_kwargs or {})
    if policy in ("MultiInputPolicy", "CnnPolicy"):
        policy_kwargs["features_extractor_kwargs"] = {"cnn_output_dim": 8}
    common = {"batch_size": 8, "max_grad_norm": 0.01, "seed": 0}
    return algorithm(policy, env, policy_kwargs=policy_kwargs, device=device, **common, **own, **(settings or {}))


def assert_close(actual, expected):
    """Adam makes a full step of any gradient, even one that is rounding. So this allows for a few steps."""
    th.testing.assert_close(actual, expected, atol=0.01, rtol=0.01, check_dtype=False)


def cpu_weights(model):
    return {name: tensor.cpu() for name, tensor in weights(model).items()}


def masked_values(model, observations, masks):
    if isinstance(model, MAPPO):
        return model.predict_with_values(observations, action_masks=masks)[1]
    return model.q_values(observations, act(model, observations, action_masks=masks))


def device_types(model):
    return {parameter.device.type for parameter in model.policy.parameters()}


@pytest.mark.parametrize(("algorithm", "policy", "settings", "options"), CASES)
def test_trains_as_on_the_cpu_and_moves_between_devices(accelerator, algorithm, policy, settings, options, tmp_path):
    """A run starts on the CPU, goes on on the device, and comes back."""
    observations, infos = Masked(algorithm, policy).reset()
    masks = {agent: info["action_mask"] for agent, info in infos.items() if "action_mask" in info}
    start = build(algorithm, policy, Masked(algorithm, policy), "cpu", settings, options).learn(16)
    start.save(tmp_path / "start", include=start.extras)
    on_cpu = load(tmp_path / "start", Masked(algorithm, policy), device="cpu").learn(8, reset_num_timesteps=False)

    with accelerator as running:
        model = load(tmp_path / "start", Masked(algorithm, policy), device=running.device)
        logs = capture_logs(model)
        model.learn(8, reset_num_timesteps=False, log_interval=1)
        assert "train/n_updates" in logs
        assert device_types(model) == {running.device.type}
        assert_close(*(act(one, observations, action_masks=masks) for one in (model, on_cpu)))
        if "critic_scope" not in settings and "burn_in" not in settings:  # Both need more than an observation.
            assert_close(*(masked_values(one, observations, masks) for one in (model, on_cpu)))
        model.save(tmp_path / "end", include=model.extras)

    back = load(tmp_path / "end", Masked(algorithm, policy), device="cpu")
    assert not same_weights(back, start)
    assert_close(weights(back), weights(on_cpu))
    assert finite(back.learn(8, reset_num_timesteps=False))


@pytest.mark.filterwarnings("ignore:Episodes differ in length")
@pytest.mark.parametrize(
    ("algorithm", "policy", "kind"), [(MADDPG, "MlpPolicy", "ensemble"), (MAPPO, "MultiInputPolicy", "whole")]
)
def test_a_new_model_imitates_as_on_the_cpu(accelerator, algorithm, policy, kind, tmp_path):
    expert = build(algorithm, policy, Masked(algorithm, policy), "cpu")
    demonstrations = record_demonstrations(expert, Masked(algorithm, policy), 2, seed=0)

    def gail(device):
        settings = {
            "batch_size": 4,
            "steps_per_update": 6,
            "buffer_size": 50,
            "net_arch": [8],
            "cloning_steps": 2,
            "seed": 0,
        }
        return GAILRewardWrapper(
            Masked(algorithm, policy), demonstrations, discriminators=kind, device=device, **settings
        )

    def imitate(device):
        model = build(algorithm, policy, gail(device), device)
        return behavior_cloning(model, demonstrations, gradient_steps=2, batch_size=4).learn(12, log_interval=1)

    on_cpu = imitate("cpu")
    with accelerator as running:
        model = imitate(running.device)
        assert device_types(model) == {running.device.type}
        assert_close(cpu_weights(model), weights(on_cpu))
        model.save(tmp_path / "model")
        load(tmp_path / "model", gail(running.device), device=running.device).learn(6, reset_num_timesteps=False)


@pytest.mark.parametrize("policy", ["CnnPolicy", "EntityLstmPolicy"])
def test_an_actor_module_runs_on_the_device_and_moves_to_the_cpu(accelerator, policy):
    """An ONNX file is written from that copy on the CPU."""
    env = Masked(MAPPO, policy)
    observations, infos = env.reset(seed=0)
    observation = observations["a"]
    mask = th.as_tensor(infos["a"]["action_mask"][None])
    with accelerator as running:
        model = build(MAPPO, policy, env, running.device).learn(8)
        module = model.actor_module("a")
        leaves = leaves_of(module.observation_space)
        tensors = [th.as_tensor(leaf.find(observation)[None]) for leaf in leaves]
        moved = nest(module.observation_space, (tensor.to(running.device) for tensor in tensors))
        on_device = module(moved, action_mask=mask.to(running.device))
        on_cpu = module.cpu()(nest(module.observation_space, iter(tensors)), action_mask=mask)
        th.testing.assert_close(on_device, on_cpu, check_device=False)
        assert device_types(model) == {running.device.type}


@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_a_replay_buffer_on_the_device_gives_the_same_batches(accelerator, policy, monkeypatch, tmp_path):
    """Also after the ring has wrapped, and after loading."""

    def assert_same_batches(model):
        model.rng = np.random.default_rng(0)
        on_cpu.rng = np.random.default_rng(0)
        th.testing.assert_close(sample(model, 200), sample(on_cpu, 200), check_device=False)

    settings = STATE | {"gradient_steps": 0}
    on_cpu = build(MADDPG, policy, Masked(MADDPG, policy), "cpu", settings)
    on_cpu.learning_starts = 1000  # Random actions are the same on every device.
    monkeypatch.setattr(on_device, "free_memory", lambda device: 0 if device.type == "cpu" else 2**30)
    with accelerator as running:
        model = build(MADDPG, policy, Masked(MADDPG, policy), running.device, settings)
        model.learning_starts = 1000
        for n_steps in (40, 20):
            on_cpu.learn(n_steps, reset_num_timesteps=False)
            assert_same_batches(model.learn(n_steps, reset_num_timesteps=False))
        on_cpu.learn(30).save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
        assert_same_batches(model)


@pytest.mark.parametrize("algorithm", [MADDPG, MASAC, QMIX])
def test_compiled_updates_neither_wait_for_the_device_nor_upload_noise_or_observations(algorithm, monkeypatch):
    monkeypatch.setattr(on_device, "free_memory", lambda device: 2**30)
    transfers = []
    with Accelerator() as running, without_kernels(graph_on_device), warnings.catch_warnings(action="error"):
        env = make_vec_env("batched/simple_spread")
        settings = {"compile": True, "gradient_steps": 0}
        model = build(algorithm, "MlpPolicy", env, running.device, settings, {"net_arch": []}).learn(12)
        monkeypatch.setattr(th, "Generator", running.new_generator)
        model.train(2, 8)  # MASAC has a graph with its actors' step, and one without.
        for n_updates in (2, 6):
            running.uploads = running.downloads = 0
            model.train(n_updates, 8)
            transfers.append((running.uploads, running.downloads))
    # The counts are those of a round, however many updates it has.
    assert transfers[0] == transfers[1]


@pytest.mark.built
@pytest.mark.skipif(not th.cuda.is_available(), reason="needs cuda")
@pytest.mark.filterwarnings("error:The update runs uncompiled")
@pytest.mark.parametrize("algorithm", [QMIX, MAPPO])
def test_cuda_graphs_make_the_plain_updates(algorithm):
    """These two draw no noise in an update, which a compiled one would draw on the device."""
    plain, compiled = (
        build(algorithm, "MlpPolicy", make_vec_env("batched/simple_spread"), "cuda", {"compile": compile}).learn(48)
        for compile in (False, True)
    )
    assert_close(weights(compiled), weights(plain))


def test_files_of_all_kinds_open_on_the_device(accelerator, tmp_path):
    expected = answers(load(FOLDER / "v1/mixed", device="cpu"))
    sb3_model = stable_baselines3.TD3("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}, device="cpu")
    sb3_model.save(tmp_path / "td3.zip")
    observation = np.ones(3, np.float32)

    with accelerator as running:
        model = load(FOLDER / "v1/mixed", device=running.device)
        model.save_agent(tmp_path / "agent", "x")
        model.load_agent(tmp_path / "agent", "x")
        assert_close(answers(model), expected)
        for open_file in (load, ITD3.load):
            model = open_file(tmp_path / "td3.zip", device=running.device)
            assert_close(act(model, observation), act(sb3_model, observation))
