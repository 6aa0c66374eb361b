"""HAPPO's update against a plain loop, and the options that running one actor at a time could break."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Discrete
from torch import nn

from sb3_marl import HAPPO, MAPPO, make_vec_env
from tests.games import Game, noise, team
from tests.helpers import capture_logs, same_weights
from tests.helpers.buffers import advantages

SEEN = Box(-1, 1, (3,))
N_STEPS = 24
N_EPOCHS = 4
RATE = 0.03
PLAIN = {"net_arch": [], "normalize_observations": False, "normalize_values": False}


def with_full_rollout(model):
    return model.learn(N_STEPS, lambda _locals, _globals: not model.rollout_buffer.full)


def plain_copy(state):
    layer = nn.Linear(*state["first.weight"].T.shape)
    layer.load_state_dict({"weight": state["first.weight"], "bias": state["first.bias"][:, 0]})
    return layer


def descend(layer, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
    optimizer.step()


class FixedOrder:
    """Stands in for the model's generator: the actors go in this order, and the steps stay in theirs."""

    def __init__(self, order):
        self.order = order

    def permutation(self, length):
        return np.array(self.order) if length == len(self.order) else np.arange(length)


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize(
    ("policy_groups", "groups", "order"),
    [("independent", [[0], [1], [2]], [2, 0, 1]), ({"pair": ["a", "b"]}, [[0, 1], [2]], [0, 1])],
)
def test_a_round_of_updates_equals_a_plain_loop(policy_groups, groups, order):
    """b joins late and dies early."""
    game = Game(
        team("a", "b", "c", observed=SEEN, action=Discrete(3)),
        length=6,
        observe=noise,
        pay=lambda game, agent: float(sum(game.actions.values()) % 3),
        stays={"b": (1, 4)},
    )
    settings = {"policy_groups": policy_groups, "critic_groups": "independent", "critic_scope": "self"}
    model = HAPPO(
        "MlpPolicy",
        game,
        RATE,
        n_steps=N_STEPS,
        n_epochs=N_EPOCHS,
        policy_kwargs=PLAIN,
        seed=0,
        device="cpu",
        **settings,
    )
    arrays = with_full_rollout(model).rollout_buffer.arrays
    observations, actions, old_log_probs, values, acting = (
        th.tensor(arrays[key][:, 0]) for key in ("block0.vector", "actions", "log_probs", "values", "team.present")
    )
    raw_advantages = th.tensor(advantages(model)[:, 0])
    actors = [plain_copy(model.policy.actor.agent_state(members[0])) for members in groups]
    critics = [plain_copy(model.policy.critic[0].agent_state(agent)) for agent in range(3)]

    def ratios_and_entropy(actor, members):
        distribution = th.distributions.Categorical(logits=actor(observations[:, members]))
        return (distribution.log_prob(actions[:, members]) - old_log_probs[:, members]).exp(), distribution.entropy()

    factors = th.ones(N_STEPS, 1)
    for group in order:
        actor = actors[group]
        members = groups[group]
        acted = acting[:, members]
        own = raw_advantages[:, members]
        weighted = factors * (own - own[acted].mean()) / own[acted].std()
        optimizer = th.optim.Adam(actor.parameters(), RATE, eps=1e-5)
        for _ in range(N_EPOCHS):
            ratios, entropy = ratios_and_entropy(actor, members)
            gains = th.minimum(ratios * weighted, ratios.clamp(0.8, 1.2) * weighted)
            descend(actor, optimizer, -(gains + 0.01 * entropy)[acted].mean())
        ratios = ratios_and_entropy(actor, members)[0].detach()
        factors = factors * th.where(acted, ratios, 1.0).prod(1, keepdim=True)
    for agent, critic in enumerate(critics):
        optimizer = th.optim.Adam(critic.parameters(), RATE, eps=1e-5)
        for _ in range(N_EPOCHS):
            errors = critic(observations[:, agent])[:, 0] - (raw_advantages + values)[:, agent]
            descend(critic, optimizer, errors[acting[:, agent]].square().mean())

    model.rng = FixedOrder(order)
    model.train()
    assert (factors - 1).abs().max() > 0.2
    for members, actor in zip(groups, actors, strict=True):
        ours = plain_copy(model.policy.actor.agent_state(members[0]))
        th.testing.assert_close(ours.state_dict(), actor.state_dict(), atol=1e-5, rtol=0)
    for agent, critic in enumerate(critics):
        ours = plain_copy(model.policy.critic[0].agent_state(agent))
        th.testing.assert_close(ours.state_dict(), critic.state_dict(), atol=1e-5, rtol=0)


def test_each_round_has_a_new_order():
    model = HAPPO("MlpPolicy", Game(team("a", "b", "c")), n_steps=2, n_epochs=1, seed=0)
    names = []
    step = model.updater.step
    model.updater.step = lambda name, loss: names.append(name) or step(name, loss)
    model.learn(12)
    rounds = [tuple(names[first : first + 4]) for first in range(0, 24, 4)]
    assert {frozenset(each[:3]) for each in rounds} == {frozenset({"actor_0", "actor_1", "actor_2"})}
    assert len(set(rounds)) > 1


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy", "EntityLstmPolicy"])
def test_one_actor_at_a_time_gives_mappos_figures_while_nothing_moves(policy):
    """Sequences are padded, and one group is not the first of its block."""
    spaces = team("a", "b", "c", observed=Box(-9, 9, (2, 2))) | team("d", observed=SEEN, action=Discrete(3))
    settings = {"n_steps": 7, "sequence_length": 3, "n_epochs": 1, "policy_groups": {"pair": ["b", "c"]}, "seed": 0}
    game = Game(spaces, length=4, observe=noise, stays={"b": (1, 3)})
    model = HAPPO(policy, game, 0.05, **settings).learn(14)
    model.learning_rate = 0
    logs = capture_logs(model)
    learn_from = model.learn_from
    expected = {}

    def compare(rollout):
        (batch,) = rollout.minibatches()
        _, entropy, values, _ = model.policy.assess(batch.observations, batch.actions, batch.lstm_inputs)
        counted = batch.observations.counted > 0
        expected["train/entropy_loss"] = -entropy[counted].mean().item()
        expected["train/value_loss"] = (values - batch.returns)[counted].square().mean().item()
        learn_from(rollout)

    model.learn_from = compare
    model.learn(7, reset_num_timesteps=False)
    assert logs["train/approx_kl"] == pytest.approx(0, abs=1e-6)
    assert {name: logs[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_it_has_mappos_policies_but_no_shared_features():
    assert HAPPO.policy_aliases.keys() == MAPPO.policy_aliases.keys()
    with pytest.raises(ValueError, match="Leave share_features_extractor out"):
        HAPPO("MlpPolicy", Game(), policy_kwargs={"share_features_extractor": True})


def test_an_actors_auxiliary_loss_is_trained():
    def trained(weight):
        spec = [{"type": "dense", "input": "own", "units": 4}, {"type": "auxiliary_loss", "weight": weight}]
        env = make_vec_env("batched/simple_spread", 2, env_kwargs={"entity_observations": True})
        model = HAPPO("EntityPolicy", env, n_steps=4, n_epochs=2, policy_kwargs={"network_spec": spec}, seed=0)
        return model.learn(8).policy.actor.state_dict()

    assert not same_weights(trained(0.0), trained(1.0))
