"""What holds for the networks of every policy: hooks, RNN state, heads and packed batches."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn

from sb3_marl import IDDPG, IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, VDN, export_onnx
from sb3_marl.networks.heads import Exploration, GaussianHead, Head, QHead
from sb3_marl.spaces.layouts import ActionLayout
from tests.games import UNIT, Game, noise, team
from tests.helpers import ONE, act
from tests.helpers.networks import full_and_packed, last_layer

REPLAY = {"learning_starts": 4, "batch_size": 4, "buffer_size": 20, "gradient_steps": 1, "train_freq": 4, "seed": 0}
ROLLOUTS = {"n_steps": 4, "n_epochs": 1, "seed": 0}


def build(algorithm, policy="MlpPolicy", game=None, **settings):
    small = ROLLOUTS if algorithm in (MAPPO, IPPO) else REPLAY
    game = game or Game(team("a", "b", action=Discrete(3)), observe=noise)
    return algorithm(policy, game, device="cpu", **small | settings)


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize(
    ("algorithm", "policy"), [(MADDPG, "MlpPolicy"), (MAPPO, "MlpPolicy"), (MAPPO, "EntityLstmPolicy")]
)
def test_a_hook_on_any_layer_fires_in_updates_and_in_acting(algorithm, policy, kind):
    model = build(algorithm, policy, policy_groups="shared", policy_kwargs={"layer_norm": True}).learn(4)
    calls = {}
    for name, layer in model.policy.named_modules():
        if name and not isinstance(layer, nn.ModuleList) and "moments" not in name:
            calls[name] = []
            getattr(layer, kind)(lambda *_, own=calls[name]: own.append(th.is_grad_enabled()))
    act(model, {"a": ONE})
    assert [name for name, own in calls.items() if name.split(".")[0] in ("actor", "normalizer") and not own] == []
    model.learn(8)
    assert [name for name, own in calls.items() if not own] == []
    assert [name for name, own in calls.items() if name.split(".")[0] in ("actor", "critic") and not any(own)] == []


def test_a_hook_can_replace_a_layers_output_until_it_is_removed():
    model = build(MADDPG, game=Game()).learn(4)
    before = act(model, {"a": ONE})["a"]
    with last_layer(model.policy.actor).register_forward_hook(lambda _, __, outputs: th.full_like(outputs, 0.5)):
        assert act(model, {"a": ONE})["a"] == pytest.approx(np.tanh(0.5))
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 0 if th.is_tensor(out) else None):
        assert act(model, {"a": ONE})["a"] == 0
    assert act(model, {"a": ONE})["a"] == before


@pytest.mark.parametrize(("algorithm", "sizes"), [(MASAC, [18]), (MAPPO, [6, 6])])
def test_act_returns_the_next_rnn_state_and_leaves_its_input_alone(algorithm, sizes):
    model = build(algorithm, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 3})
    policy = model.policy
    observation, _ = model.roster.pack({"a": ONE})
    state = tuple(part + 0.5 for part in policy.initial_rnn_state(1, with_critics=True))
    _, _, after = policy.act(observation, state, sample=False, with_critics=True)
    assert [part.shape for part in after] == [(1, 2, size) for size in sizes]
    for old, new in zip(state, after, strict=True):
        assert (old == 0.5).all()
        assert (new[0, 0] != 0.5).all()
        assert (new[0, 1] == 0.5).all()  # b does not act.
    (of_actors,) = policy.act(observation, (state[0][..., :6],), sample=False)[2]
    np.testing.assert_array_equal(of_actors, after[0][..., :6])


@pytest.mark.parametrize(
    ("head", "exploration", "shares"),
    [
        (Head(), Exploration(), [0.25, 0.75, 0]),
        (GaussianHead(), Exploration(), [0.25, 0.75, 0]),
        (QHead(), Exploration(epsilon=0.2), [0.1, 0.9, 0]),
        (QHead(), Exploration(temperature=0.5), [0.1, 0.9, 0]),
    ],
)
def test_a_head_samples_with_the_probabilities_that_it_gives(head, exploration, shares):
    layout = ActionLayout(Discrete(3))
    outputs = th.tensor([0, np.log(3), 9], dtype=th.float32).view(1, 3, 1).expand(-1, -1, 5000)
    mask = th.tensor([True, True, False]).view(1, 3, 1)
    actions = head.sample(layout, outputs, mask, th.Generator().manual_seed(0), exploration)
    chosen = actions.flatten().long()
    assert (chosen.bincount(minlength=3) / 5000).tolist() == pytest.approx(shares, abs=0.02)
    th.testing.assert_close(
        head.log_prob(layout, outputs, mask, actions, exploration)[0].exp(), th.tensor(shares)[chosen]
    )
    assert (head.mode(layout, outputs, mask) == 1).all()


class Small(nn.Linear):
    """A user's network."""


def crowd(action):
    """The groups of one block lie interleaved, and c is a block of its own."""
    spaces = team(*(f"{role}_{number}" for number in range(4) for role in "ab"), action=action)
    spaces |= team("c_0", "c_1", "c_2", observed=Box(-9, 9, (2,)), action=action)
    return Game(spaces, observe=noise, pay=lambda game, agent: game.rng.normal(ord(agent[0]) - 96))


@pytest.mark.parametrize(
    ("algorithm", "policy", "scope", "options"),
    [
        (IDDPG, "MlpPolicy", None, {"agent_index": True, "late_actions": True, "batch_norm": True}),
        (IDDPG, "MlpPolicy", None, {"agent_index": True, "actor_class": Small, "critic_class": Small}),
        (MASAC, "MlpLstmPolicy", "role", {"pooled_critic": True, "lstm_hidden_size": 3}),
        (MAPPO, "EntityLstmPolicy", None, {"pooled_critic": True, "net_arch": [4, 4], "lstm_hidden_size": 3}),
        (VDN, "MlpPolicy", "role", {}),
    ],
)
@th.no_grad()
def test_a_packed_batch_gets_the_numbers_of_the_full_one(algorithm, policy, scope, options):
    action = MultiDiscrete([2, 3]) if algorithm is VDN else Dict(move=UNIT, say=Discrete(2))
    with th.enable_grad():
        model = build(
            algorithm, policy, crowd(action), policy_groups="by_role", critic_scope=scope, policy_kwargs=options
        )
        policy = model.learn(8).policy
    assert policy.why_not_packed() is None
    # By row. a_1 fills a row, but does not act.
    agents = ["a_3", "b_0", "a_1", "b_2", "c_2", "c_0"]
    acting = [0, 1, 3, 4, 5]

    def numbers(observations):
        outputs = policy.actor(observations, training=False)
        actions = [out[:, : block.action.width].tanh() for block, out in zip(model.roster.blocks, outputs, strict=True)]
        values = policy.critic[0](observations, []) if algorithm is MAPPO else policy.values(observations, actions)
        results = [th.cat(outputs).sum(1), policy.to_reward_units(values, observations)]
        if algorithm in (IDDPG, MASAC):
            results.append(policy.critic[0].with_own_actions(observations, actions, [-part for part in actions]))
        if policy.rnn_size:
            results.append(policy.actor.next_state(policy.actor.encode(observations), observations).sum(1))
        return th.stack([*results, getattr(policy, "mixer", policy.actor).averaged(values, observations)])

    full, packed = full_and_packed(policy, agents, acting)
    rows = [model.roster.index[agents[row]] for row in acting]
    th.testing.assert_close(numbers(packed)[:, acting], numbers(full)[:, rows], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "reason"),
    [
        (MADDPG, {}, "pooled_critic=True would not"),
        (QMIX, {}, "mixer (MonotonicMixers) may need a row"),
        (
            VDN,
            {"policy_groups": {"all": ["a_*", "b_*"], "c": ["c_*"]}, "critic_scope": "role"},
            "one group differently",
        ),
        (IPPO, {"critic_groups": "independent"}, "critic_groups differ"),
        (IDQN, {"policy_groups": {"a": ["a_*"]}}, "different sizes"),
    ],
)
def test_a_policy_says_why_it_cannot_take_packed_batches(algorithm, settings, reason):
    model = build(algorithm, game=crowd(Discrete(2)), **{"policy_groups": "by_role"} | settings)
    assert reason in model.policy.why_not_packed()


class Eavesdropper(nn.Linear):
    """In a shared actor, the inputs of all members lie in one batch, so this hears the others."""

    decentralized = False

    def forward(self, inputs):
        return super().forward(inputs + inputs.mean(0))


def test_an_actor_that_reads_other_agents_does_not_leave_its_team(tmp_path):
    model = build(IDDPG, game=Game(), policy_groups="shared", policy_kwargs={"actor_class": Eavesdropper})
    assert "not decentralized" in model.policy.why_not_packed()
    for alone in (
        lambda: model.actor_module("a"),
        lambda: model.save_agent(tmp_path / "a", "a"),
        lambda: export_onnx(model, tmp_path / "a", "a"),
    ):
        with pytest.raises(ValueError, match="not decentralized"):
            alone()


def test_the_class_of_each_policy_name_has_a_path():
    policy = build(MAPPO, "MlpLstmPolicy").policy
    assert type(pickle.loads(pickle.dumps(policy))) is MAPPO.policy_aliases["MlpLstmPolicy"]
