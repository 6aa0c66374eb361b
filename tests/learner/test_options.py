"""Each option does what its name says."""

import gymnasium
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import DDPG, IDDPG, ITD3, MADDPG, MATD3, CheckpointError, zoo
from tests.games import Game, clock, noise, team
from tests.helpers import ONE, act, capture_logs, same_weights, weights
from tests.helpers.buffers import sample
from tests.helpers.networks import extractors_of, first_layer, late_action_weights, td_targets
from tests.helpers.training import n_updates

TRIO = team("wolf_0", "wolf_1", "sheep_0")
ONES = dict.fromkeys(TRIO, ONE)


def make(algorithm=MADDPG, game=None, policy_kwargs=None, **settings):
    """Twenty steps in the buffer, and no update yet."""
    game = game or Game(TRIO, observe=clock)
    policy_kwargs = {"net_arch": [16, 16], **(policy_kwargs or {})}
    settings = {"buffer_size": 100, "seed": 0, "device": "cpu", **settings}
    return algorithm("MlpPolicy", game, policy_kwargs=policy_kwargs, **settings).learn(20)


def changed_by_update(model):
    before = weights(model)
    model.train(1, 16)
    names = {name.split(".")[0] for name, tensor in weights(model).items() if not th.equal(tensor, before[name])}
    return names - {"normalizer", "reward_moments"}


@pytest.mark.parametrize(
    ("algorithm", "settings", "actor_every", "targets_every"),
    [(MADDPG, {}, 1, 1), (MATD3, {}, 2, 2), (ITD3, {}, 2, 2), (MADDPG, {"target_update_interval": 3}, 1, 3)],
)
def test_what_is_updated_when(algorithm, settings, actor_every, targets_every):
    model = make(algorithm, **settings)
    assert same_weights(model.actor.state_dict(), model.policy.actor_target.state_dict())
    for update in range(1, 7):
        expected = {"critic"} | ({"actor"} if update % actor_every == 0 else set())
        expected |= {"actor_target", "critic_target"} if update % targets_every == 0 else set()
        assert changed_by_update(model) == expected


def test_only_td3_has_twins_and_noisy_targets_by_default():
    for algorithm, twins in ((MADDPG, 1), (MATD3, 2)):
        model = make(algorithm)
        batch = sample(model, 8)
        assert len(model.critic) == twins
        assert th.equal(td_targets(model, batch), td_targets(model, batch)) == (twins == 1)


def test_actors_and_critics_have_rates_of_their_own():
    model = make(learning_rate=LinearSchedule(0.1, 0.02, 1.0), actor_learning_rate=0.0)
    assert "actor" not in changed_by_update(model)
    assert model.critic.optimizer.param_groups[0]["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize("pooled", [False, True], ids=["concatenated", "pooled"])
@pytest.mark.parametrize(
    ("algorithm", "scope", "seen"),
    [
        (MADDPG, None, {"wolf_0", "wolf_1", "sheep_0"}),
        (IDDPG, None, {"wolf_0"}),
        (ITD3, None, {"wolf_0"}),
        (MADDPG, "role", {"wolf_0", "wolf_1"}),
        (MADDPG, {"wolf_*": "self"}, {"wolf_0"}),
    ],
)
def test_a_critic_sees_its_scope_and_no_more(algorithm, scope, seen, pooled):
    model = make(algorithm, critic_scope=scope, policy_kwargs={"pooled_critic": pooled})
    value = model.q_values(ONES, ONES)["wolf_0"]
    assert {agent for agent in TRIO if model.q_values(ONES | {agent: -ONE}, ONES)["wolf_0"] != value} == seen
    assert {agent for agent in TRIO if model.q_values(ONES, ONES | {agent: -ONE})["wolf_0"] != value} == seen


@pytest.mark.parametrize(
    "options",
    [{}, {"pooled_critic": True}, {"late_actions": True}, {"batch_norm": True}],
    ids=lambda options: next(iter(options), "plain"),
)
@pytest.mark.parametrize("groups", ["independent", "by_role"])
def test_swapping_own_actions_equals_a_full_pass_for_each_agent(options, groups):
    model = make(game=Game(TRIO, observe=clock, stays={"wolf_1": (0, 3)}), policy_groups=groups, policy_kwargs=options)
    batch, critic = sample(model, 8), model.critic[0]
    own = th.rand(3, 1, 8, requires_grad=True)
    values, acting = critic.with_own_actions(batch.observations, batch.actions, [own]), batch.observations.acting
    (gradient,) = th.autograd.grad((values * acting).sum(), own)
    for agent in range(3):
        joint = th.where(th.arange(3).view(3, 1, 1) == agent, own, batch.actions[0])
        expected = critic(batch.observations, [joint])[agent] * acting[agent]
        th.testing.assert_close(values[agent] * acting[agent], expected)
        th.testing.assert_close(gradient[agent], th.autograd.grad(expected.sum(), own)[0][agent])


@pytest.mark.parametrize(
    ("settings", "n_different"),
    [
        ({}, 3),
        ({"policy_groups": "shared"}, 1),
        ({"policy_groups": "by_role"}, 2),
        ({"policy_groups": {"odd": ["wolf_1", "sheep_*"]}}, 2),
        ({"policy_groups": "shared", "policy_kwargs": {"agent_index": True}}, 3),
        ({"critic_groups": "shared"}, 3),
    ],
)
def test_only_a_group_acts_alike(settings, n_different):
    model = make(**settings)
    model.train(2, 16)
    assert len({round(action.item(), 5) for action in act(model, ONES).values()}) == n_different


def test_late_actions_skip_the_first_layer():
    critic = make(policy_kwargs={"late_actions": True, "net_arch": [16, 12]}).critic[0]
    assert (first_layer(critic).weight.shape[1], late_action_weights(critic).shape[1:]) == (16, (12, 3))


def test_batch_norm_learns_in_updates_and_acts_on_running_statistics():
    model = make(policy_kwargs={"batch_norm": True, "normalize_observations": False})
    model.train(3, 16)
    means = {name: tensor for name, tensor in weights(model).items() if name.endswith("running_mean")}
    assert len(means) == 8
    assert all(mean.any() and th.equal(mean, means[name.replace("_target", "")]) for name, mean in means.items())
    before = weights(model)
    in_a_batch = act(model, {"wolf_0": np.array([[1.0], [50.0]])})["wolf_0"][0]
    np.testing.assert_allclose(in_a_batch, act(model, ONES)["wolf_0"], atol=1e-6)
    assert same_weights(model, before)


def test_act_with_target_also_after_saving_actors_alone(tmp_path):
    model = make(tau=1e-9, learning_rate=0.1, policy_kwargs={"act_with_target": True, "normalize_observations": False})
    before = act(model, ONES)["wolf_0"]
    assert "actor" in changed_by_update(model)
    model.save(tmp_path / "actors", exclude=["critic"])
    for acting in (model, MADDPG.load(tmp_path / "actors")):
        np.testing.assert_allclose(act(acting, ONES)["wolf_0"], before, atol=1e-6)


def test_values_targets_and_actions_are_logged_in_reward_units():
    game = Game(team("a"), length=1, terminal=True, pay=lambda game, agent: 50)
    model = make(DDPG, game, learning_rate=0.02)
    logs = capture_logs(model)
    model.train(60, 16)
    model.dump_logs()
    assert logs["train/td_target_mean"] == pytest.approx(50)
    assert logs["train/q_mean"] == logs["train/q/a"] == pytest.approx(50, abs=5)
    assert model.q_values({"a": ONE}, {"a": ONE * 0})["a"] == pytest.approx(50, abs=5)
    assert (logs["train/action_mean"], logs["train/action_std"]) == pytest.approx((0, 0.58), abs=0.3)


def test_observations_and_rewards_in_other_units_train_the_same_team():
    def trained(scale, shift):
        game = Game(observe=lambda game, agent: ONE * game.t * scale + shift, pay=lambda game, agent: game.t * scale)
        model = make(game=game)
        model.train(5, 16)
        return act(model, {"a": ONE * 2 * scale + shift})["a"]

    np.testing.assert_allclose(trained(1000, 500), trained(1, 0), atol=1e-4)


class Doubler(BaseFeaturesExtractor):
    def __init__(self, observation_space, width):
        super().__init__(observation_space, width)
        self.linear = th.nn.Linear(observation_space.shape[0], width)

    def forward(self, observations):
        return 2 * self.linear(observations)


def test_each_network_trains_an_extractor_of_its_own():
    extractor = {"features_extractor_class": Doubler, "features_extractor_kwargs": {"width": 4}}
    model = make(policy_groups="by_role", policy_kwargs=extractor, max_grad_norm=1.0)
    before = {name: tensor for name, tensor in weights(model).items() if name.endswith("linear.weight")}
    model.train(1, 16)
    assert len(before) == 2 * 4
    assert not any(th.equal(weights(model)[name], tensor) for name, tensor in before.items())


def test_extractors_are_clipped_when_nothing_else_learns():
    options = {"features_extractor_class": Doubler, "features_extractor_kwargs": {"width": 4}}
    model = make(policy_kwargs=options, max_grad_norm=1e-4)
    for name, parameter in model.policy.actor.named_parameters():
        parameter.requires_grad_("extractors" in name)
    model.train(1, 16)
    extractors = extractors_of(model.policy.actor)
    norms = [th.cat([p.grad.flatten() for p in extractor.parameters()]).norm().item() for extractor in extractors]
    assert len(norms) > 1
    assert norms == pytest.approx([1e-4] * len(norms), rel=0.01)


def test_one_agents_networks_move_to_another_agent(tmp_path):
    game = Game(team("a", "b", observed=Box(3, 9, (1,))), observe=noise)
    source, target = make(IDDPG, game), make(IDDPG, Game(team("x", "y")), seed=1)
    source.train(3, 16)
    untouched = act(target, {"x": ONE})["x"]
    for network in ("actor", "critic"):
        source.save_agent(tmp_path / network, "a", network)
        target.load_agent(tmp_path / network, "y")
    np.testing.assert_allclose(act(target, {"y": ONE * 5})["y"], act(source, {"a": ONE * 5})["a"], atol=1e-6)
    np.testing.assert_equal(act(target, {"x": ONE})["x"], untouched)
    expected = source.q_values({"a": ONE * 5}, {"a": ONE})["a"]
    assert target.q_values({"y": ONE * 5}, {"y": ONE})["y"] == pytest.approx(expected)
    with pytest.raises(CheckpointError, match="does not fit agent 'wolf_0'"):
        make(policy_kwargs={"net_arch": [4, 4]}).load_agent(tmp_path / "actor", "wolf_0")


@pytest.mark.parametrize(
    ("name", "rate", "tau", "batch_size"),
    [
        ("lowe2017", 1e-2, 0.01, 1024),
        ("gonzalez", 1e-4, 0.005, 256),
        ("svnerd", 4e-4, 1e-3, 128),
        ("coach", 1e-3, 1e-3, 64),
    ],
)
def test_presets_train(name, rate, tau, batch_size):
    model = MADDPG("MlpPolicy", Game(), **zoo.preset(name) | {"learning_starts": 96, "buffer_size": 200}).learn(100)
    assert (model.learning_rate, model.tau, model.batch_size) == (rate, tau, batch_size)
    assert n_updates(model) > 0


def test_a_gymnasium_envs_only_key_may_be_the_agents_own_id():
    env = TransformObservation(
        gymnasium.make("Pendulum-v1"), lambda seen: {"agent_0": seen}, Dict(agent_0=Box(-9, 9, (3,)))
    )
    assert act(DDPG("MlpPolicy", env, buffer_size=1), env.reset()[0]).shape == (1,)
