"""Replayed sequences give an LSTM what it had in play, and TD(λ) targets follow their recursion."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Discrete
from torch import nn

from sb3_marl import GASIL, IDDPG, IDQN, ISAC, MASAC, VDN, CounterfactualMADDPG, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.networks.lstm_scan import lstm_scan
from tests.games import Game, Timetable, team
from tests.helpers.buffers import best_episodes_batch, priorities, sample
from tests.helpers.networks import encode_step, last_layer, make_constant, td_targets

RAW = {"normalize_observations": False, "normalize_rewards": False}
FROZEN = {"learning_rate": 0.0, "learning_starts": 0, "gradient_steps": 0, "seed": 0, "device": "cpu"}


@pytest.mark.parametrize("burn_in", [0, 2])
def test_the_scan_and_its_gradient_equal_a_loop_of_torchs_cells(burn_in):
    th.manual_seed(0)
    cells = [nn.LSTMCell(3, 4).double() for _ in range(2)]
    inputs = th.randn(6, 2, 3, 40, dtype=th.float64, requires_grad=True)
    state = th.randn(2, 8, 40, dtype=th.float64)
    keeps, acts = (th.rand(2, 6, 2, 1, 40) < 0.7).double()

    outputs = []
    for slot, cell in enumerate(cells):
        held = state[slot].T
        for step in range(6):
            held = (held.detach() if step == burn_in else held) * keeps[step, slot].T
            after = th.cat(cell(inputs[step, slot].T, held.chunk(2, dim=1)), dim=1)
            outputs.append(after[:, :4].T)
            held = th.where(acts[step, slot].T > 0, after, held)
    expected = th.stack(outputs).unflatten(0, (2, 6)).transpose(0, 1)
    weight = th.stack([th.cat([c.weight_ih, c.weight_hh, (c.bias_ih + c.bias_hh)[:, None]], dim=1) for c in cells])
    scanned = lstm_scan(inputs, weight, state, keeps, acts, burn_in)

    th.testing.assert_close(scanned, expected)
    leaves = [inputs, *cells[0].parameters(), *cells[1].parameters()]
    th.testing.assert_close(*(th.autograd.grad(out[burn_in:].sin().sum(), leaves) for out in (scanned, expected)))


class Eventful(Game):
    """Agents wait, die, run out of time and come back at random. No observation is ever shown twice.

    :param lives: gets, for each observation, all that its agent has acted on in that life, and then the observation.
    """

    def __init__(self, lives, waits):
        super().__init__(team("a", "b", "c", observed=Box(-9, 9, (2,)), action=Discrete(2)))
        self.lives = lives
        self.waits = waits
        self.metadata = {"name": "eventful", "has_turns": waits}

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.pasts = {agent: [] for agent in self.possible_agents}
        return self._show(), {}

    def step(self, actions):
        for agent in actions:
            self.pasts[agent] = self.lives[self.shown[agent].tobytes()]
        returning = [agent for agent in self.possible_agents if agent not in self.pasts and self.rng.random() < 0.3]
        is_last = self.rng.random() < 0.1
        ends = {agent: self.rng.choice(3, p=[0, 0.5, 0.5] if is_last else [0.9, 0.05, 0.05]) for agent in self.pasts}
        goes_on = 0 in ends.values()
        if goes_on:
            self.pasts |= {agent: [] for agent in returning}
        observations = self._show()
        self.pasts = {agent: past for agent, past in self.pasts.items() if not ends.get(agent)}
        movers = [agent for agent in self.pasts if not self.waits or agent in returning or self.rng.random() < 0.3]
        self.agents = movers or list(self.pasts)[:1]
        terminated, truncated = ({agent: ends.get(agent) == kind for agent in observations} for kind in (1, 2))
        return observations, dict.fromkeys(observations, 1.0), terminated, truncated, {}

    def _show(self):
        self.shown = {agent: self.rng.normal(size=2).astype(np.float32) for agent in self.pasts}
        self.lives |= {seen.tobytes(): [*self.pasts[agent], seen] for agent, seen in self.shown.items()}
        return self.shown


def features_in_play(model, network, lives):
    """``[agents, features, lives]``: each agent's features at the end of each life, one step at a time."""
    n_agents = len(model.agents)
    state = th.zeros(n_agents, sum(model.policy.rnn_sizes), len(lives))
    blank = model.policy.tensors(model.roster.blank((len(lives),)))
    for steps_left in range(max(map(len, lives)), 0, -1):
        seen = th.tensor(np.array([life[-min(steps_left, len(life))] for life in lives])).T.expand(n_agents, -1, -1)
        has_begun = th.tensor([len(life) >= steps_left for life in lives]).float().expand(n_agents, -1)
        step = blank._replace(vectors=[seen], acting=has_begun, all_acting=False)
        features, state = encode_step(network, step, state)
    return features


@pytest.mark.parametrize(
    ("algorithm", "waits", "settings"),
    [
        (IDQN, False, {"n_steps": 1}),
        (IDQN, False, {"burn_in": 0, "replay_buffer_kwargs": {"bootstrap_terminal": True}}),
        (VDN, True, {"policy_groups": "shared"}),
        (MASAC, True, {"n_steps": 2, "replay_buffer_class": PrioritizedReplayBuffer}),
        (CounterfactualMADDPG, False, {"policy_groups": "shared"}),
        (GASIL, True, {"n_suffixes": 3}),
    ],
)
@th.no_grad()
def test_every_lstm_remembers_in_replay_what_it_did_in_play(algorithm, waits, settings):
    """The ring wraps, the number of env copies changes, and episodes are broken off."""
    lives = {}
    options = RAW | {"lstm_hidden_size": 4, "net_arch": [4]}
    settings = FROZEN | {"buffer_size": 251, "sequence_length": 5, "burn_in": 2, "policy_kwargs": options} | settings
    model = algorithm("MlpLstmPolicy", make_vec_env(lambda: Eventful(lives, waits), 3), **settings).learn(150)
    model.set_env(make_vec_env(lambda: Eventful(lives, waits), 2, seed=50))
    model.learn(80).learn(60, reset_num_timesteps=False)
    model.set_env(make_vec_env(lambda: Eventful(lives, waits), 2, seed=60))
    batch = (best_episodes_batch if algorithm is GASIL else sample)(model.learn(20), 500)

    counted = batch.observations.counted > 0
    valued = counted & (batch.discounts > 0) & (batch.next_observations.acting > 0)
    networks = [module for module in model.policy.modules() if hasattr(module, "rnn_start") and module.rnn_size]
    assert len(networks) == {IDQN: 2, VDN: 2, MASAC: 5, GASIL: 4, CounterfactualMADDPG: 6}[algorithm]
    for observations, matters in ((batch.observations, counted), (batch.next_observations, valued)):
        agents, samples = matters.nonzero().T
        assert len(samples) > 150
        own_lives = [lives[seen.tobytes()] for seen in observations.vectors[0][agents, :, samples].numpy()]
        for network in networks:
            expected = features_in_play(model, network, own_lives)[agents, :, th.arange(len(agents))]
            th.testing.assert_close(
                network.encode(observations).features[agents, :, samples], expected, atol=1e-3, rtol=0
            )


def test_first_and_last_steps_are_replayed_as_often_as_the_others():
    game = Timetable(["ab"] * 5, team("a", "b", action=Discrete(2)), terminal=False)
    model = IDQN("MlpLstmPolicy", game, sequence_length=4, policy_kwargs=RAW, **FROZEN | {"learning_starts": 999})
    observations = sample(model.learn(300), 12_000).observations
    times = observations.vectors[0][0, 0][observations.counted[0] > 0].long()
    np.testing.assert_allclose(times.bincount() / len(times), 0.2, atol=0.015)


def test_a_sequence_is_drawn_and_weighted_by_its_steps_priorities():
    game = Timetable(["ab"] * 40, team("a", "b", action=Discrete(2)))
    replay = {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 1, "beta": 1}}
    model = IDQN("MlpLstmPolicy", game, sequence_length=4, policy_kwargs=RAW, **FROZEN | replay).learn(40)
    batch = sample(model, 4000)
    errors = 1 + 20 * (batch.observations.vectors[0][:, 0] == 20)
    model.replay_buffer.note_errors(batch, errors.float(), th.zeros(2, 4000))
    np.testing.assert_allclose(priorities(model.replay_buffer)[:40], 1 + 20 * (np.arange(40) == 20), atol=1e-4)

    batch = sample(model, 8000)
    has_step_20 = (batch.observations.vectors[0][0, 0].view(4, -1) == 20).any(0)
    # Four sequences hold that step, each with a mean priority of 6, out of 60 in all.
    assert has_step_20.float().mean() == pytest.approx(4 * 6 / 60, abs=0.04)
    th.testing.assert_close(batch.importance.view(4, -1), th.where(has_step_20, 1 / 6, 1.0).expand(4, -1))


def lambda_return(decisions, time, steps_left, length, terminal, value, bonus=0.0):
    """With γ = 0.9 and λ = 0.7. The step from ``time`` pays ``time + 1``.

    :param steps_left: how many later steps the sequence holds.
    """
    end = min([decision for decision in decisions if decision > time], default=length)
    reward = sum(0.9 ** (step - time) * (step + 1) for step in range(time, end))
    if end == length and terminal:
        return reward
    rest = value
    if end < length and end - time <= steps_left:
        later = lambda_return(decisions, end, steps_left - (end - time), length, terminal, value, bonus)
        rest = 0.3 * value + 0.7 * later
    return reward + 0.9 ** (end - time) * (rest + bonus)


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("movers", [["ab"] * 9, list("abbabaaab")], ids=["together", "in turns"])
@pytest.mark.parametrize(
    ("algorithm", "policy"), [(IDQN, "MlpLstmPolicy"), (VDN, "MlpPolicy"), (IDDPG, "MlpPolicy"), (ISAC, "MlpPolicy")]
)
def test_td_lambda_targets(algorithm, policy, movers, terminal):
    """Every value is 5. ISAC's actors toss a coin, which adds ln 2 at each decision."""
    agents = team("a", "b", action=Discrete(2))
    env = make_vec_env(lambda: Timetable(movers, agents, terminal=terminal, has_turns=len(movers[0]) == 1), 2)
    settings = FROZEN | {"gamma": 0.9, "td_lambda": 0.7, "sequence_length": 6, "policy_kwargs": RAW}
    model = algorithm(policy, env, **settings | ({"ent_coef": 1.0} if algorithm is ISAC else {})).learn(36)
    make_constant(last_layer(model.policy.actor), 0.0)
    for target in [model.policy.actor_target] if issubclass(algorithm, IDQN) else model.policy.critic_target:
        make_constant(last_layer(target), 5.0)
    batch = sample(model, 240)
    targets = td_targets(model, batch)

    counted = batch.observations.counted.nonzero().tolist()
    assert len(counted) > 150
    for agent, place in counted:
        time = int(batch.observations.vectors[0][agent, 0, place])
        decisions = [step for step, acting in enumerate(movers) if algorithm is VDN or "ab"[agent] in acting]
        steps_left = 5 - place // 40
        if algorithm is VDN and len(movers[0]) == 1 and not terminal and time + steps_left >= 8:
            continue  # At the time limit, the team's value is that of both members, and elsewhere that of one.
        value = 5.0 * len(movers[0]) if algorithm is VDN else 5.0
        expected = lambda_return(decisions, time, steps_left, 9, terminal, value, np.log(2) * (algorithm is ISAC))
        assert targets[agent, place] == pytest.approx(expected, rel=1e-5)


def test_a_teams_lambda_return_runs_past_a_members_death():
    game = Timetable(["ab", "a", "a"], team("a", "b", action=Discrete(2)), deaths={"b": 1}, pay=lambda game, agent: 0.0)
    game.pay = lambda game, agent: 8.0 * (agent == "a" and game.t == 3)
    settings = FROZEN | {"gamma": 0.5, "td_lambda": 1.0, "sequence_length": 3, "policy_kwargs": RAW}
    model = VDN("MlpPolicy", game, **settings).learn(9)
    batch = sample(model, 90)
    is_whole = (batch.observations.vectors[0][0, 0, :30] == 0) & (batch.observations.counted[0, :30] > 0)
    assert is_whole.any()
    np.testing.assert_allclose(td_targets(model, batch)[:, :30][:, is_whole], 0.25 * 4, rtol=1e-5)
