"""Where few of many agents are alive, updates and replay hold only those, and learn what the full roster would."""

import logging
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete

from sb3_marl import IDDPG, IDQN, IPPO, MADDPG, MAPPO, MASAC, QMIX, evaluate_agents, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer
from sb3_marl.training import packing
from tests.games import Game, team
from tests.helpers import capture_logs, same_weights, weights
from tests.helpers.buffers import Road, stored

POOLED = {"pooled_critic": True}
OFF_POLICY = {"learning_starts": 6, "batch_size": 8, "buffer_size": 90, "train_freq": 2, "gradient_steps": 1}
ON_POLICY = {"n_steps": 12, "batch_size": 12, "n_epochs": 2, "sequence_length": 4}


class Tolls(Game):
    """Two of 40 cars take turns. Each sees a cue at its first turn, and is rewarded for naming that at its second."""

    metadata = {"name": "tolls", "has_turns": True}

    def __init__(self):
        super().__init__(team(*(f"car_{number}" for number in range(40)), action=Discrete(2)))

    def reset(self, seed=None, options=None):
        super().reset(seed)
        cars = self.rng.choice(self.possible_agents, 2, replace=False).tolist()
        self.cues = dict(zip(cars, self.rng.integers(2, size=2), strict=True))
        self.agents = cars[:1]
        return self._cues(), {}

    def step(self, actions):
        self.t += 1
        rewards = {car: float(self.t > 2 and action == self.cues[car]) for car, action in actions.items()}
        self.agents = [] if self.t == 4 else [list(self.cues)[self.t % 2]]
        return self._cues(), rewards, dict.fromkeys(self.cues, self.t == 4), dict.fromkeys(self.cues, False), {}

    def _cues(self):
        return {car: np.float32([(2 * cue - 1) * (self.t < 2)]) for car, cue in self.cues.items()}


class Halved:
    """A user's subclass of any algorithm."""

    def update(self, batch):
        self.rows = len(batch.observations.acting)
        super().update(batch._replace(rewards=batch.rewards / 2) if hasattr(batch, "rewards") else batch)


def build(algorithm, policy="MlpPolicy", road=Road, policy_kwargs=None, **changes):
    settings = (ON_POLICY if issubclass(algorithm, MAPPO) else OFF_POLICY) | {"policy_groups": "by_role"} | changes
    # Plain SGD shows a wrong scale of the gradient, which Adam would hide.
    policy_kwargs = {"net_arch": [8, 8], "optimizer_class": th.optim.SGD} | (policy_kwargs or {})
    return algorithm(policy, make_vec_env(road, 2), 0.02, policy_kwargs=policy_kwargs, seed=0, **settings)


class EvenTieBreaks(np.random.Generator):
    """Replay draws a number for each agent of a batch, so how many it draws would depend on the packing."""

    def random(self, shape):
        return np.full(shape, 0.5) if shape[0] == OFF_POLICY["batch_size"] else super().random(shape)


def build_for_comparing(algorithm, **settings):
    model = build(algorithm, **settings)
    model.rng = EvenTieBreaks(np.random.PCG64(0))
    return model


@pytest.fixture
def unpacked(monkeypatch):
    """Calls a function while no roster is large enough to be packed."""

    def call(function):
        with monkeypatch.context() as patch:
            patch.setattr(packing, "FEWEST_PACKED_AGENTS", 10**6)
            return function()

    return call


def rows_in_updates(model):
    rows = []
    step = model.updater.step
    model.updater.step = lambda name, loss: rows.append(len(loss.terms)) or step(name, loss)
    return rows


DISCRETE = partial(Road, Discrete(3))
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4}}
CASES = {
    "own critics": (IDDPG, {"policy_kwargs": {"agent_index": True, "batch_norm": True}, "max_grad_norm": 0.5}),
    "pooled": (MADDPG, {"policy_kwargs": POOLED, "replay_buffer_class": PrioritizedReplayBuffer}),
    "pooled by role": (MASAC, {"policy_kwargs": POOLED, "critic_scope": "role", "road": DISCRETE}),
    "rewards after death": (IDDPG, {"road": partial(Road, rewards_after_done=True), "n_steps": 1}),
    "a rush ends the packing": (IDDPG, {"road": partial(Road, late_rush=14)}),
    "q-learning": (IDQN, {"road": DISCRETE, "policy_kwargs": {"agent_index": True}}),
    "ppo": (MAPPO, {"policy_kwargs": POOLED | {"agent_index": True}, "anchor_coef": 0.1}),
    "lstm": (IPPO, LSTM | {"road": DISCRETE}),
    "replayed lstm": (IDDPG, LSTM | {"sequence_length": 4, "burn_in": 2}),
    "td lambda": (IDQN, {"road": DISCRETE, "td_lambda": 0.7, "sequence_length": 4}),
    "replayed turns": (MADDPG, {"road": partial(Road, has_turns=True), "policy_kwargs": POOLED}),
    "ppo with turns": (
        MAPPO,
        {"road": partial(Road, has_turns=True, rewards_after_done=True), "policy_kwargs": POOLED},
    ),
    "subclass": (type("Mine", (Halved, IDDPG), {}), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_packed_training_gives_the_weights_of_the_full_roster(case, unpacked, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sb3_marl")
    # A draw of noise has the batch's shape, so only constant noise is the same in both.
    monkeypatch.setattr(th, "rand", lambda *shape, generator: th.ones(*shape) * 0.5)
    monkeypatch.setattr(th, "randn", lambda *shape, generator: th.ones(*shape) * 0.3)
    algorithm, settings = CASES[case]
    expected = weights(unpacked(lambda: build_for_comparing(algorithm, **settings).learn(48)))
    model = build_for_comparing(algorithm, **settings)
    before = weights(model)
    rows = rows_in_updates(model)
    logs = capture_logs(model)
    model.learn(48)
    assert rows[0] < 20
    assert (rows[-1] == 49) == ("rush" in case) == any("stops packing" in message for message in caplog.messages)
    assert not same_weights(before, model)
    assert np.isfinite([value for key, value in logs.items() if key.startswith("train/")]).all()
    th.testing.assert_close(weights(model), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (IDQN, {"td_lambda": 0.5, "learning_starts": 64, "gradient_steps": 1, "buffer_size": 999, "burn_in": 2}),
        (IPPO, {"n_steps": 8, "n_epochs": 4}),
    ],
)
def test_a_packed_subclass_with_turns_and_an_lstm_learns_to_repeat_a_cue(algorithm, settings):
    options = {"policy_groups": "shared", "policy_kwargs": {"net_arch": [], "lstm_hidden_size": 8}, "seed": 0}
    mine = type("Mine", (Halved, algorithm), {})
    model = mine("MlpLstmPolicy", make_vec_env(Tolls, 8), 0.03, batch_size=64, sequence_length=4, **options, **settings)
    assert model.learn(640).rows == 2
    assert sum(evaluate_agents(model, Tolls, 4).returns.values()).tolist() == [2] * 4


def test_the_first_reward_after_a_death_reaches_an_agent_whose_index_has_passed_to_another():
    class LateFine(Game):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | ({"car_1": -16.0} if self.t == 4 else {}), *rest

    cars = [f"car_{number}" for number in range(40)]
    stays = dict.fromkeys(cars, (99, 99)) | {"car_0": (0, 99), "car_1": (0, 1), "car_7": (2, 99)}
    model = build(IDDPG, road=lambda: LateFine(team(*cars), stays=stays), learning_starts=100, gamma=0.5).learn(10)
    batch = stored(model)
    assert len(batch.rewards) == 3
    assert batch.observations.members[1, ::2].tolist() == [1, 7, 7, 7, 7]
    assert (batch.rewards * batch.observations.counted)[1, ::2].tolist() == [1 - 16 / 8, 0, 1, 1, 1]


def test_a_newcomers_reward_does_not_go_to_the_last_agent_at_its_index():
    class PaysNewcomers(Game):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(self.agents, 100.0) | rewards, *rest

    cars = [f"car_{number}" for number in range(40)]
    stays = dict.fromkeys(cars, (99, 99)) | {"car_0": (0, 99), "car_1": (0, 2), "car_7": (3, 99)}
    model = build(IDDPG, road=lambda: PaysNewcomers(team(*cars), stays=stays), learning_starts=100).learn(10)
    batch = stored(model)
    assert len(batch.rewards) == 2
    assert batch.rewards[batch.observations.counted > 0].unique().tolist() == [1.0]


def test_replay_memory_follows_the_agents_that_are_alive():
    few, many = (build(IDDPG, road=partial(Road, n_cars=n_cars)).learn(20) for n_cars in (24, 27))
    assert few.replay_buffer.n_bytes == many.replay_buffer.n_bytes
    assert build(IDDPG, road=partial(Road, n_cars=2000), buffer_size=10**6).replay_buffer.n_bytes < 10**9


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (MADDPG, {}),
        (IDDPG, {"critic_groups": "independent"}),
        (IDDPG, {"policy_groups": {"some": "car_1*", "others": "bus_*"}}),
        (MADDPG, {"policy_groups": {"all": ["car_*", "bus_*"]}, "critic_scope": "role", "policy_kwargs": POOLED}),
        (QMIX, {"road": DISCRETE}),
        (IDDPG, {"return_bound": 1.0}),
        (type("Mine", (IDDPG,), {"why_not_packed": lambda self: "I say so"}), {}),
    ],
)
def test_a_model_in_which_it_matters_who_is_who_keeps_the_full_roster_and_says_why_once(algorithm, settings, caplog):
    caplog.set_level(logging.INFO, "sb3_marl")
    model = build(algorithm, **settings)
    rows = rows_in_updates(model)
    model.learn(8)
    assert set(rows) == {49}
    assert sum("does not pack its agents, because" in message for message in caplog.messages) == 1


def test_a_packed_buffer_and_a_full_one_open_in_each_others_models(tmp_path, unpacked):
    fill = partial(build, IDDPG, road=partial(Road, rewards_after_done=True), learning_starts=100)
    packed = fill().learn(34)
    full = unpacked(lambda: fill().learn(34))
    expected = stored(full)
    packed.save_replay_buffer(tmp_path / "packed")
    full.save_replay_buffer(tmp_path / "full")
    assert (tmp_path / "packed.npz").stat().st_size < (tmp_path / "full.npz").stat().st_size

    for model, file in [(unpacked(fill), "packed"), (fill(), "full")]:
        model.load_replay_buffer(tmp_path / file)
        batch = stored(model)
        counted = batch.observations.counted
        assert th.equal(counted, expected.observations.counted)
        assert th.equal(batch.rewards * counted, expected.rewards * counted)
        assert th.equal(*(part.observations.vectors[0] * counted[:48, None] for part in (batch, expected)))
        model.train(1, 8)


def test_a_packed_run_resumes_exactly(tmp_path):
    model, stopped = (build(IDDPG, road=partial(Road, rewards_after_done=True)).learn(14) for _ in range(2))
    stopped.save(tmp_path / "model", include=["replay_buffer"])
    resumed = IDDPG.load(tmp_path / "model", stopped.get_env(), force_reset=False)
    for run in (model, resumed):
        run.learn(30, reset_num_timesteps=False)
    assert same_weights(model, resumed)
