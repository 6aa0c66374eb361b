"""PPO's losses against SB3's and on paper, and its memory."""

import copy

import gymnasium
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_marl import IPPO, MAPPO, evaluate_agents, load, make_vec_env
from sb3_marl.extend import Observations
from sb3_marl.networks.heads import Distribution
from sb3_marl.networks.losses import probability_leak_loss, standardized
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.tasks import BatchedTask, Role
from sb3_marl.training.rollout import Rollout
from sb3_marl.wrappers import FixedAgents
from tests.games import LINE, UNIT, Game, clock, noise, team
from tests.helpers import ONE, capture_logs, values_of, weights
from tests.helpers.buffers import advantages, rollout_sequences
from tests.helpers.networks import first_layer, linear_layers, make_constant
from tests.helpers.training import last_observation


class Wander(gymnasium.Env):
    observation_space = Box(-1, 1, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        seen = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return seen, float(np.sum(action) * seen[0]), bool(seen[1] > 0.8), self.steps == 5, {}


def stop_when_full(model):
    return lambda _locals, _globals: not model.rollout_buffer.full


def copy_weights(theirs, ours):
    policy = theirs.policy
    for networks, plain_layers in (
        (ours.policy.actor, (policy.mlp_extractor.policy_net[0], policy.action_net)),
        (ours.policy.critic[0], (policy.mlp_extractor.value_net[0], policy.value_net)),
    ):
        for stacked, plain in zip(linear_layers(networks), plain_layers, strict=True):
            stacked.weight.data += 0.2 * th.randn_like(stacked.weight)
            plain.weight.data, plain.bias.data = stacked.weight.data[0].clone(), stacked.bias.data[0, :, 0].clone()


@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), Discrete(3), MultiDiscrete([2, 3])], ids=str)
@pytest.mark.parametrize("options", [{}, {"clip_range_vf": 0.1, "normalize_advantage": False}], ids=str)
def test_with_one_agent_the_loss_and_the_advantages_are_sb3s(space, options):
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.1}
    settings |= {"learning_rate": 0.01, "seed": 0, "device": "cpu", **options}
    networks = {"net_arch": [8], "activation_fn": nn.Tanh, "log_std_init": -0.3}
    plain = networks | {"normalize_observations": False, "normalize_values": False}
    ours, theirs = (
        IPPO("MlpPolicy", Wander(space), policy_kwargs=plain, **settings),
        PPO("MlpPolicy", Wander(space), policy_kwargs=networks, **settings),
    )
    ours.learn(32, stop_when_full(ours))
    arrays, buffer = ours.rollout_buffer.arrays, theirs.rollout_buffer
    assert arrays["final_values"].any()
    assert arrays["terminated"].any()
    buffer.observations[:], buffer.actions[:] = arrays["block0.vector"][:, :, 0], arrays["actions"]
    buffer.values[:], buffer.log_probs[:], buffer.episode_starts[:] = (
        arrays["values"][..., 0],
        arrays["log_probs"][..., 0],
        np.roll(arrays["dones"], 1, axis=0),
    )
    buffer.rewards[:], buffer.full = (arrays["rewards"] + 0.9 * arrays["final_values"])[..., 0], True
    # With other weights than the rollout's, some ratios and values are clipped.
    copy_weights(theirs, ours)
    last_value = theirs.policy.predict_values(th.as_tensor(last_observation(ours))).detach()
    buffer.compute_returns_and_advantage(last_value, arrays["dones"][-1])
    np.testing.assert_allclose(advantages(ours)[..., 0], buffer.advantages, atol=1e-5)

    logs = []
    for model in (ours, theirs):
        logs.append(capture_logs(model))
        model.train(), model.logger.dump()
    assert 0 < logs[1]["train/clip_fraction"] < 1
    for name in ("loss", "policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction"):
        assert logs[0][f"train/{name}"] == pytest.approx(logs[1][f"train/{name}"], abs=1e-5), name


def test_log_probabilities_and_entropies_add_over_the_parts_of_an_action():
    layout = ActionLayout(Dict(bit=MultiBinary(1), move=UNIT, say=Discrete(3)))
    # The mean, the logits of bit and of say, and the log standard deviation.
    outputs = th.tensor([0.5, 0, np.log(3), 0, 9, 0, np.log(2)]).float().view(1, -1, 1)
    choice = Distribution(layout, outputs, th.tensor([1, 1, 1, 0, 1]).bool().view(1, -1, 1))
    normal = th.distributions.Normal(0.5, 2.0)
    action = th.tensor([1.5, 0, 1, 0, 0, 1]).view(1, -1, 1)
    assert choice.log_prob(action).item() == pytest.approx(normal.log_prob(th.tensor(1.5)) + np.log(0.75 * 0.5))
    assert choice.entropy().item() == pytest.approx(
        normal.entropy() - 0.75 * np.log(0.75) + 0.25 * np.log(4) + np.log(2)
    )


def test_advantages_are_standardised_within_each_actors_group():
    values, acting = th.tensor([[1.0, 99], [3, 5], [10, 30], [7, 99]]), th.tensor([[1.0, 0], [1, 1], [1, 1], [1, 0]])
    result = standardized(values, acting, th.tensor([0, 0, 1, 2]), th.tensor(0.1))[acting > 0]
    assert result.tolist() == pytest.approx([-1, 0, 1, -(0.5**0.5), 0.5**0.5, 1])


def test_advantages_that_vary_less_than_the_floor_stay_small():
    values, acting = th.tensor([[1.0, 1.02], [-0.03, 99]]), th.tensor([[1.0, 1], [1, 0]])
    result = standardized(values, acting, th.tensor([0, 1]), th.tensor(0.1))[acting > 0]
    assert result.tolist() == pytest.approx([-0.1, 0.1, -0.3], abs=1e-5)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy", "EntityLstmPolicy"])
@pytest.mark.parametrize("batch_size", [6, 4])
def test_an_update_sees_the_very_probabilities_and_values_of_its_rollout(policy, batch_size, monkeypatch):
    """Statistics must not move in between, and sequences must replay the LSTMs, with episodes starting within them."""
    game = Game(team("a", "b", "c", observed=Box(-9, 9, (2, 2))), length=4, observe=noise, stays={"b": (1, 3)})
    settings = {"n_steps": 7, "sequence_length": 3, "batch_size": 6, "policy_groups": {"pair": ["a", "b"]}, "seed": 0}
    model = MAPPO(
        policy, make_vec_env(lambda: copy.deepcopy(game), 2), 0.05, n_epochs=1, device="cpu", **settings
    ).learn(28)
    model.learn(14, stop_when_full(model), reset_num_timesteps=False)
    policy, buffer, compared = model.policy, model.rollout_buffer, 0
    # With no advantages, the returns are the rollout's values. The value statistics must stay as they are.
    monkeypatch.setattr(policy.value_moments, "refresh", lambda: None)
    sequences = rollout_sequences(model)
    rollout = Rollout(sequences, policy, batch_size, False, np.random.default_rng(0), model.updater.backend)
    for batch in rollout.minibatches():
        with th.no_grad():
            log_probs, _, values, _ = policy.assess(batch.observations, batch.actions, batch.lstm_inputs)
        acting = batch.observations.acting > 0
        np.testing.assert_allclose(log_probs[acting], batch.old_log_probs[acting], atol=1e-4)
        np.testing.assert_allclose(values[acting], batch.returns[acting], atol=1e-4)
        compared += acting.sum()
    assert compared == buffer.arrays["team.present"].sum()

    model.learning_rate, model.clip_range, logs = 0, 1e-3, capture_logs(model)
    model.learn(0, reset_num_timesteps=False)
    assert logs["train/clip_fraction"] == 0


def test_minibatches_that_are_drawn_together_learn_and_log_as_if_drawn_alone(monkeypatch):
    def trained():
        game = Game(team("a", "b"), length=4, observe=noise, pay=lambda game, agent: game.t, stays={"b": (1, 3)})
        model = MAPPO("MlpPolicy", game, 0.01, n_steps=23, batch_size=4, n_epochs=3, seed=0)
        logs = capture_logs(model)
        return weights(model.learn(23)), {name: value for name, value in logs.items() if name.startswith("train/")}

    together = trained()
    monkeypatch.setattr("sb3_marl.buffers.sequences.BYTES_PER_DRAW", 1)
    monkeypatch.setattr("sb3_marl.training.rollout._UPDATES_PER_REDUCTION", 1)
    alone = trained()
    th.testing.assert_close(together[0], alone[0], atol=1e-4, rtol=0)
    assert together[1] == pytest.approx(alone[1], abs=1e-4)
    assert together[1]["train/n_updates"] == 18


def test_target_kl_ends_a_round_early():
    counts = [
        MAPPO("MlpPolicy", Game(observe=noise), 0.1, n_steps=16, target_kl=limit, seed=0).learn(16).updater.n_updates
        for limit in (None, 1e-4)
    ]
    assert counts == [5, 1]


def test_short_runs_add_up_to_a_rollout():
    model = MAPPO("MlpPolicy", Game(), n_steps=8, n_epochs=1).learn(8)
    assert [model.learn(3).updater.n_updates for _ in range(3)] == [1, 1, 2]


def test_clipped_values_still_learn_when_their_units_change():
    """The returns are 51 and 53. Their mean becomes the critic's 0, from where values may move by the clip alone."""
    game = Game(team("a"), length=2, terminal=True, observe=clock, pay=lambda game, agent: 49 + 2 * game.t)
    linear = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = MAPPO("MlpPolicy", game, 0.01, gamma=0.0, n_steps=8, n_epochs=60, clip_range_vf=0.2, policy_kwargs=linear)
    make_constant(first_layer(model.policy.critic[0]), 0)
    model.learn(8)
    values = [values_of(model, {"a": ONE * step})["a"] for step in (0, 1)]
    assert values == pytest.approx([51.8, 52.2], abs=0.015)


def test_a_run_too_short_for_an_update_says_so():
    with pytest.warns(UserWarning, match="Nothing has been learned yet for .*: the first update needs 2,048 steps"):
        MAPPO("MlpPolicy", Game()).learn(3)


class Trunk(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.linear = nn.Linear(1, 4)

    def forward(self, observations):
        return self.linear(observations).relu()


@pytest.mark.parametrize("shared", [True, False])
def test_the_value_loss_trains_the_actors_trunk_only_if_it_is_shared(shared):
    options = {"features_extractor_class": Trunk, "share_features_extractor": shared}
    model = IPPO(
        "MlpPolicy", Game(team("a", action=Discrete(1)), observe=clock), n_steps=8, policy_kwargs=options, seed=0
    )
    trunks = [name for name in weights(model) if name.endswith("linear.weight")]
    before = weights(model)[trunks[0]]
    assert [name.split(".")[0] for name in trunks] == (["actor"] if shared else ["actor", "critic"])
    assert th.equal(weights(model.learn(8))[trunks[0]], before) != shared


@pytest.mark.parametrize("options", [{"pooled_critic": True}, {"state_dependent_std": True}, {}], ids=str)
@pytest.mark.parametrize(("algorithm", "sees_others"), [(MAPPO, True), (IPPO, False)])
def test_predict_with_values(algorithm, sees_others, options):
    model = algorithm("MlpPolicy", Game(observe=noise), 1e-3, n_steps=8, policy_kwargs=options, seed=0).learn(8)
    answers = [model.predict_with_values({"a": ONE, "b": ONE * seen}, deterministic=True) for seen in (0, 1)]
    np.testing.assert_equal(answers[0][0], model.predict({"a": ONE, "b": ONE * 0}, deterministic=True)[0])
    assert (answers[0][1]["a"] != answers[1][1]["a"]) == sees_others
    assert answers[0][2]["a"] == pytest.approx(0.5 - np.log(2 * np.pi) / 2, abs=0.2)


class Recall(BatchedTask):
    """Each agent sees a bit, then two blanks, and is paid for naming the bit at the last step."""

    def __init__(self, n_envs):
        super().__init__(n_envs, {"agent": Role(2, LINE, Discrete(2))}, max_cycles=3)
        self.bit, self.time = np.zeros((n_envs, 2), int), np.zeros((n_envs, 1), int)

    def restart(self, copies):
        self.bit[copies], self.time[copies] = self.rng.integers(2, size=(len(copies), 2)), 0

    def observe(self):
        return {"agent": ((2 * self.bit - 1) * (self.time == 0))[..., None]}

    def advance(self, actions):
        self.time += 1
        self.last_paid = (actions["agent"] == self.bit) * (self.time == 3)
        return {"agent": self.last_paid}

    def terminated(self):
        return {"agent": self.time == 3}


def trained_to_recall(policy):
    options = {"net_arch": [16]} | ({"lstm_hidden_size": 16} if "Lstm" in policy else {})
    settings = {"n_steps": 8, "sequence_length": 4, "n_epochs": 2, "batch_size": 256, "policy_kwargs": options}
    return IPPO(policy, make_vec_env(Recall, 64), 0.01, seed=0, device="cpu", **settings).learn(8192, log_interval=None)


def test_an_mlp_cannot_recall():
    assert evaluate_agents(trained_to_recall("MlpPolicy"), make_vec_env(Recall, 200), 200, seed=0).mean < 0.6


def test_an_lstm_recalls_wherever_it_is_used(tmp_path):
    trained_to_recall("MlpLstmPolicy").save(tmp_path / "model", exclude=["critic"])
    model = load(tmp_path / "model")
    assert evaluate_agents(model, make_vec_env(Recall, 7), 70, seed=0).mean == 1
    assert evaluate_policy(model, make_vec_env(Recall, 7), 70)[0] == 1
    # As an opponent, and with only a part of its team.
    env = FixedAgents(make_vec_env(Recall, 7), {"agent_0": model})
    assert evaluate_agents(model, env, 70, seed=0).mean == 1
    env.reset()
    paid = [env.step(np.zeros((7, 1), int)) and env.venv.unwrapped.last_paid[:, 0].sum() for _ in range(9)]
    assert paid == [0, 0, 7] * 3

    def last_choice(bit, restart):
        state = None
        for step, seen in enumerate([bit, 0, 0]):
            actions, state = model.predict({"agent_1": ONE * seen}, state, np.array([restart and step == 1]), True)
        return actions["agent_1"]

    assert [last_choice(bit, restart=False) for bit in (-1, 1)] == [0, 1]
    assert last_choice(-1, restart=True) == last_choice(1, restart=True)
    state = model.predict({"agent_0": ONE, "agent_1": ONE})[1]
    state = model.predict({"agent_1": ONE * 0}, state, {"agent_0": False, "agent_1": True})[1]
    np.testing.assert_equal(state[0][:, 1], model.predict({"agent_1": ONE * 0})[1][0][:, 1])
    assert state[0][:, 0].any()
    with pytest.raises(ValueError, match="state must be None, or what the last call"):
        model.predict({"agent_1": ONE}, state=np.zeros(3))


@pytest.mark.parametrize(("decay", "mean", "variance"), [(1.0, 3, 9), (0.5, 2, 8)])
def test_the_values_statistics_fade_from_rollout_to_rollout(decay, mean, variance):
    """All returns of the first rollout are 6, and those of the second 0. At 0.5, the sixes weigh a third."""
    game = Game(length=1, terminal=True, pay=lambda game, agent: 6.0 * (len(game.history) <= 4))
    moments = MAPPO("MlpPolicy", game, n_steps=4, value_stats_decay=decay).learn(8).policy.value_moments
    np.testing.assert_allclose(moments.shift, mean, rtol=1e-5)
    np.testing.assert_allclose(moments.scale, variance**-0.5, rtol=1e-5)


@pytest.mark.parametrize(("groups", "leaks"), [([0, 1], [0.05, 0.0]), ([0, 0], [0.05 - 0.025 * 2**0.5] * 2)])
@pytest.mark.parametrize("counts_groups", [False, True])
def test_the_leak_where_all_samples_count(groups, leaks, counts_groups):
    """In one group, 32 samples have lost 0.05 on average, and their standard error is ``0.1 / sqrt(32)``."""
    ratios = th.tensor([[0.9] * 16, [0.9, 1.1] * 8], requires_grad=True)
    ones = th.ones(2, 16)
    observations = Observations([], [], [], ones, ones, 0 * ones, all_acting=True, state=None)
    losses = probability_leak_loss(ratios, observations, th.tensor(groups), len(set(groups)) if counts_groups else None)
    (gradient,) = th.autograd.grad(losses.sum(), ratios)
    assert (-gradient[:, 0]).tolist() == pytest.approx(leaks, abs=1e-6)


def test_the_leak_on_paper():
    """Agent 0 has lost 0.1 in each of 16 samples that count: 0.1 on average, less two standard errors of 0.025.

    Agent 1's ratios move as far, but average 1.
    """
    ratios = th.tensor([[0.9] * 16 + [5], [0.9, 1.1] * 8 + [1]], requires_grad=True)
    counted = th.tensor([[1.0] * 16 + [0], [1] * 17])
    observations = Observations([], [], [], counted, counted, 1 - counted, all_acting=False, state=None)
    losses = probability_leak_loss(ratios, observations, th.tensor([0, 1]))
    (gradient,) = th.autograd.grad((losses * counted).sum(), ratios)
    assert gradient.flatten().tolist() == pytest.approx([-0.05] * 16 + [0] * 18)
