"""The losses of learning from logs, on paper, and tiny logs with known answers."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import GASIL, IDQN, MADDPG, MASAC, QMIX, CounterfactualMADDPG, ImplicitQLearning
from sb3_marl.imitation import Demonstrations, Trajectory, record_demonstrations
from tests.families import CASES, Masked, each_of
from tests.games import UNIT
from tests.helpers.backends import n_graphs, without_kernels
from tests.helpers.buffers import logged

QUICK = {"seed": 0, "device": "cpu", "batch_size": 64, "learning_rate": 1e-2, "tau": 0.2}
SEEN = np.ones(1, np.float32)


def one_step_logs(actions, rewards, action_space):
    """:param actions: ``{agent: an action for each episode}``. All agents get the episode's reward."""
    episodes = [
        {agent: Trajectory([SEEN], [own[number]], rewards=[reward], terminated=[1]) for agent, own in actions.items()}
        for number, reward in enumerate(rewards)
    ]
    return Demonstrations(episodes, action_space=action_space)


def chosen(model, agent="a", seen=SEEN):
    return float(np.squeeze(model.predict({agent: seen}, deterministic=True)[0][agent]))


@pytest.mark.parametrize(("expectile", "value"), [(0.5, 0.5), (0.9, 0.9)])
def test_values_are_the_expectile_of_the_logged_actions(expectile, value):
    """The second step earns 0 or 1, equally often. For such a pair, the expectile is its own level."""
    episodes = [{"a": Trajectory([[0.0], [1.0]], [0, last], rewards=[0, last], terminated=[0, 1])} for last in (0, 1)]
    settings = QUICK | {"expectile": expectile, "gamma": 0.5, "n_steps": 1, "learning_rate": LinearSchedule(5e-3, 0, 1)}
    model = ImplicitQLearning("MlpPolicy", Demonstrations(episodes), **settings).learn_offline(200)
    assert model.q_values({"a": np.float32([0])}, {"a": 0})["a"] == pytest.approx(0.5 * value, abs=0.04)
    assert model.q_values({"a": np.float32([1])}, {"a": 1})["a"] == pytest.approx(1, abs=0.04)


def test_the_mean_cloning_term_is_the_typical_change_in_value():
    logs = one_step_logs({"a": [[-0.5], [0.9]]}, [0.0, 1.0], UNIT)
    model = MADDPG("MlpPolicy", logs, policy_kwargs={"normalize_rewards": False}, **QUICK).learn_offline(20)
    own = chosen(model)
    own_value, *logged_values = (model.q_values({"a": SEEN}, {"a": [action]})["a"] for action in (own, -0.5, 0.9))
    typical_change = np.sqrt(np.mean(np.square(own_value - np.array(logged_values))))
    errors = np.square(own - np.array([-0.5, 0.9]))

    batch = logged(model)
    batch = batch._replace(observations=model.policy.normalized(batch.observations))
    terms = model.policy.cloning_term(batch, {})[0].tolist()
    assert terms == pytest.approx(typical_change * errors / errors.mean(), rel=1e-2)
    # With TD errors of 30, advantages count as no smaller than 10.
    noisy = {"q": th.zeros(1, 2), "td_target": th.tensor([[30.0, -30.0]])}
    assert model.policy.cloning_term(batch, noisy).mean().item() == pytest.approx(10, rel=1e-2)


@each_of(ImplicitQLearning, MADDPG, MASAC, CounterfactualMADDPG, GASIL)
def test_actors_improve_on_the_logs_but_stay_where_those_have_been(algorithm):
    """More is better as far as the logs go, which is to about 0.2. Nothing is known of the rest."""
    actions = np.random.default_rng(0).normal(0, 0.1, (200, 1))
    logs = one_step_logs({"a": actions}, 100 + 1000 * actions[:, 0], UNIT)
    assert 0.03 < chosen(algorithm("MlpPolicy", logs, **QUICK).learn_offline(150)) < 0.25
    if algorithm is MADDPG:
        assert chosen(algorithm("MlpPolicy", logs, cloning_weight=0, **QUICK).learn_offline(150)) > 0.5


@each_of(ImplicitQLearning, MADDPG, MASAC, IDQN, QMIX)
def test_the_best_logged_choice_beats_the_commonest_and_one_that_was_never_tried(algorithm):
    """All rewards are negative, so an untrained value of about 0 would make choice 2 look best."""
    actions = {"a": [0] * 6 + [1] * 4, "b": [0, 1] * 5}
    rewards = [-3.0 + own + other for own, other in zip(actions["a"], actions["b"], strict=True)]
    model = algorithm("MlpPolicy", one_step_logs(actions, rewards, Discrete(3)), **QUICK).learn_offline(150)
    assert (chosen(model, "a"), chosen(model, "b")) == (1, 1)


def test_an_agent_gets_no_credit_for_what_its_teammate_did_at_the_same_time():
    """Choice 1 costs agent a 1. But in the logs it mostly comes with b's 1, which earns 4."""
    pairs = [(0, 0)] * 4 + [(1, 1)] * 4 + [(0, 1), (1, 0)]
    actions = dict(zip("ab", np.transpose(pairs), strict=True))
    logs = one_step_logs(actions, 4.0 * actions["b"] - actions["a"], Discrete(2))
    assert chosen(ImplicitQLearning("MlpPolicy", logs, **QUICK).learn_offline(150)) == 0
    assert chosen(ImplicitQLearning("MlpPolicy", logs, critic_scope="self", **QUICK).learn_offline(150)) == 1


def test_a_compiled_update_from_logs_has_the_cloning_term():
    actions = np.random.default_rng(0).normal(0, 0.1, (50, 1))
    logs = one_step_logs({"a": actions}, actions[:, 0], UNIT)
    with without_kernels():
        eager, compiled = (MADDPG("MlpPolicy", logs, compile=own, **QUICK).learn_offline(6) for own in (False, True))
    assert n_graphs(compiled)
    assert chosen(compiled) == pytest.approx(chosen(eager), abs=1e-4)


OFF_POLICY_CASES = [case for case in CASES if hasattr(case[0], "load_replay_buffer")] + [
    (ImplicitQLearning, "MlpLstmPolicy", {"sequence_length": 3}, {"lstm_hidden_size": 4}),
    (ImplicitQLearning, "EntityPolicy", {"policy_groups": "shared"}, {"n_critics": 2}),
    (ImplicitQLearning, "MultiInputPolicy", {}, {"pooled_critic": True}),
]


@pytest.mark.parametrize(("algorithm", "policy", "settings", "policy_kwargs"), OFF_POLICY_CASES)
def test_each_family_learns_from_logs_with_masks_and_deaths_and_goes_on_online(
    make_model, algorithm, policy, settings, policy_kwargs
):
    logs = record_demonstrations("random", Masked(algorithm, policy), 3, seed=0)
    if settings.get("critic_scope") == "state":
        with pytest.raises(ValueError, match="state"):
            make_model(Masked(algorithm, policy), policy, policy_kwargs, **settings).load_replay_buffer(logs)
        return
    model = make_model(logs, policy, policy_kwargs, **settings)
    before = model.get_parameters()["policy"]
    after = model.learn_offline(4).get_parameters()["policy"]
    assert any(not th.equal(before[name], after[name]) for name in before if name.startswith("actor."))

    env = Masked(algorithm, policy)
    model.set_env(env)
    assert model.learn(24).replay_buffer.size() == 12 + 24
    assert all(action["eat_food"] != 3 for action in env.actions_of("a"))
