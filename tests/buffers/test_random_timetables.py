"""Random waits, deaths, respawns, time limits and resets, against returns that are summed step by step from a log."""

import io
import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_marl import IDQN, IPPO, VDN, load, make_vec_env
from tests.games import THREE_LEVELS, Game, team
from tests.helpers import same_weights
from tests.helpers.buffers import stored, whole_returns

GAMMA = 0.75
SEED = 0
PLAIN = {"net_arch": [], "normalize_observations": False}


@dataclass
class Step:
    acting: set
    rewards: dict
    terminated: set
    truncated: set
    acts_next: set
    is_done: bool
    next_number: int = 0
    #: The episode's next step, once it has been taken.
    following: "Step | None" = None


class Chaos(Game):
    """Up to three agents are alive. Each observes the number under which the next step is logged, and its own."""

    def __init__(self, log, numbers, n_agents=4, waits=True, rewards_after_done=True):
        super().__init__(team(*range(n_agents), observed=Box(0, np.inf, (2,)), action=THREE_LEVELS))
        self.log, self.numbers, self.waits, self.rewards_after_done = log, numbers, waits, rewards_after_done
        self.metadata = {"name": "chaos", "has_turns": waits}
        self.cast = range(0, n_agents, n_agents // 4)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.alive, self.dead, self.last = set(self.cast[:3]), set(), None
        self.agents = self._movers()
        return self._observations(self.alive), {}

    def step(self, actions):
        rewarded = self.alive | (self._some(self.dead, 0.3) if self.rewards_after_done else set())
        rewards = {agent: float(self.rng.integers(1, 9)) for agent in sorted(rewarded)}
        lived = self.alive
        terminated = self._some(lived, 0.15)
        truncated = self._some(lived - terminated, 1 if self.rng.random() < 0.06 else 0.03)
        self.alive = lived - terminated - truncated
        joining = sorted(self._some(set(self.cast) - lived, 0.15))[: 3 - len(lived)] if self.alive else []
        self.agents = sorted({*self._movers(), *joining})
        self.alive |= set(joining)
        self.dead = (self.dead | terminated) - self.alive

        step = Step(set(actions), rewards, terminated, truncated, set(self.agents), not self.alive)
        if self.last is not None:
            self.last.following = step
        self.log[self.number] = self.last = step
        flags = ({agent: agent in ended for agent in lived} for ended in (terminated, truncated))
        observations = self._observations(lived | self.alive)
        step.next_number = self.number
        return observations, rewards, *flags, {}

    def _some(self, agents, chance):
        return {agent for agent in sorted(agents) if self.rng.random() < chance}

    def _movers(self):
        return sorted(self._some(self.alive, 0.5 if self.waits else 1)) or sorted(self.alive)[:1]

    def _observations(self, agents):
        self.number = next(self.numbers)
        return {agent: np.float32([self.number, agent]) for agent in agents}


def transition(step, agent, follows_the_dead, members=None):
    """A decision's reward, its discount and its last step, or None if that has not been taken."""
    members = members or {agent}
    reward, discount, dead = 0, 1, set()
    while step is not None:
        reward += discount * step.rewards.get(agent, 0)
        discount *= GAMMA
        dead |= step.terminated & members
        arriving = members & (step.acts_next | step.truncated)
        if arriving or step.is_done or (dead == members and not follows_the_dead):
            return reward, discount * bool(arriving - dead), step
        step = step.following
    return None


def n_step_transition(step, n_steps, *whose):
    result = transition(step, *whose)
    for _ in range(n_steps - 1 if result else 0):
        reward, discount, last = result
        later = transition(last.following, *whose) if discount and not last.truncated else None
        if later:
            result = reward + discount * later[0], discount * later[1], later[2]
    return result


def chaos(**options):
    log = {}
    return log, partial(Chaos, log, itertools.count(1), **options)


def play(model, make_game):
    """With a reset in the middle of the episodes, and then another number of envs."""
    model.learn(40).env.reset()
    model.learn(30).set_env(make_vec_env(make_game, 3, seed=SEED + 50))
    return model.learn(45)


KINDS = [
    {"waits": False, "rewards_after_done": False},
    {"waits": True, "rewards_after_done": False},
    {"waits": False, "rewards_after_done": True},
    {"waits": True, "rewards_after_done": True},
]
PACKED = [kind | {"n_agents": 32} for kind in KINDS]


@pytest.mark.filterwarnings("ignore:Training has started new episodes")
@pytest.mark.parametrize(
    ("algorithm", "kind"), [(IDQN, kind) for kind in KINDS[1::2] + PACKED] + [(VDN, kind) for kind in KINDS]
)
def test_replayed_transitions(algorithm, kind):
    log, make_game = chaos(**kind)
    options = {"policy_groups": "shared", "policy_kwargs": PLAIN, "gamma": GAMMA, "seed": SEED}
    model = play(algorithm("MlpPolicy", make_vec_env(make_game, 2), buffer_size=101, **options), make_game)
    members = set(range(4)) if algorithm is VDN else None
    for n_steps in (1, 3):
        batch = stored(model, n_steps)
        assert len(batch.rewards) <= 4
        for index, sample in batch.observations.acting.nonzero().tolist():
            number, agent = batch.observations.vectors[0][index, :, sample].tolist()
            expected = n_step_transition(log[number], n_steps, agent, kind["rewards_after_done"], members)
            is_counted = batch.observations.counted[index, sample] > 0
            if expected is None:
                assert not is_counted
                continue
            reward, discount, last = expected
            assert batch.rewards[index, sample].item() == pytest.approx(reward, rel=1e-5)
            assert batch.discounts[index, sample].item() == pytest.approx(discount, rel=1e-5)
            # Of agents whose transitions end at different steps, only some count.
            assert is_counted or (discount and (kind["waits"] or kind["rewards_after_done"]))
            if is_counted and discount:
                assert batch.next_observations.vectors[0][:, 0, sample].max() == last.next_number


def whole_return(step, agent):
    """The return of an agent's life and the steps that are left in it, or 0 and -1 if the episode has not ended."""
    steps = [step]
    while steps[-1].following is not None:
        steps.append(steps[-1].following)
    if not steps[-1].is_done:
        return 0, -1
    steps_left = next(delay for delay, step in enumerate(steps) if agent in step.terminated | step.truncated)
    own = steps[: steps_left + 1] + [*itertools.takewhile(lambda s: agent not in s.acting, steps[steps_left + 1 :])]
    return sum(GAMMA**delay * step.rewards.get(agent, 0) for delay, step in enumerate(own)), steps_left


def test_whole_returns_stay_right_while_the_ring_wraps():
    log, make_game = chaos()
    model = IDQN("MlpPolicy", make_game(), buffer_size=41, policy_kwargs=PLAIN, gamma=0.5, seed=SEED)
    for n_envs in (1, 1, 3, 2, 2):
        if n_envs != model.n_envs:
            model.set_env(make_vec_env(make_game, n_envs, seed=SEED + 9 * n_envs))
        batch = stored(model.learn(24))
        whole_returns(model, batch)
        model.gamma = GAMMA
        found = whole_returns(model, batch)
        for agent, sample in batch.observations.acting.nonzero().tolist():
            expected = whole_return(log[batch.observations.vectors[0][agent, 0, sample].item()], agent)
            assert [array[agent, sample] for array in found] == pytest.approx(expected, rel=1e-5)


class Recording(IPPO):
    """Its values are the observed number. It records the returns of each rollout, and learns nothing."""

    def learn_from(self, rollout):
        self.rollouts.append({})
        for batch in rollout.minibatches():
            for index, sample in batch.observations.counted.nonzero().tolist():
                number, agent = batch.observations.vectors[0][index, :, sample].tolist()
                self.rollouts[-1][number, agent] = batch.returns[index, sample].item()


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize("kind", KINDS[:3] + PACKED[3:])
def test_lambda_returns(kind):
    log, make_game = chaos(**kind)
    options = {"policy_groups": "shared", "policy_kwargs": PLAIN | {"normalize_values": False}, "seed": SEED}
    env = make_vec_env(make_game, 2)
    model = Recording("MlpPolicy", env, n_steps=5, gamma=GAMMA, gae_lambda=0.5, batch_size=1, **options)
    model.rollouts = []
    for parameter in model.policy.critic.parameters():
        parameter.data.zero_()
    next(model.policy.critic.parameters()).data.view(-1)[0] = 1
    model.learn(120)

    latest = {decision: returns for returns in model.rollouts for decision in returns}
    for number, step in log.items():
        for agent in step.acting:
            expected = transition(step, agent, follows_the_dead=True)
            if expected is None:
                continue
            reward, discount, last = expected
            returns = latest[number, agent]
            value = last.next_number
            next_return = value if agent in last.truncated else (value + returns.get((value, agent), value)) / 2
            assert returns[number, agent] == pytest.approx(reward + discount * next_return, rel=1e-4, abs=1e-4)
    if not kind["rewards_after_done"]:
        assert sum(map(len, model.rollouts)) == len(latest)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(IDQN, {"learning_starts": 10, "buffer_size": 31, "train_freq": 4, "gradient_steps": 1}), (IPPO, {"n_steps": 4})],
)
def test_a_packed_run_with_waits_resumes_exactly(algorithm, settings):
    options = {"policy_groups": "shared", "policy_kwargs": {"net_arch": []}, "batch_size": 16, "seed": SEED}
    whole, stopped = (
        algorithm("MlpPolicy", make_vec_env(chaos(n_agents=32)[1], 2), **options, **settings).learn(22)
        for _ in range(2)
    )
    for _ in range(2):
        stopped.save(file := io.BytesIO())
        stopped = load(file, stopped.env, force_reset=False).learn(14, reset_num_timesteps=False)
        assert same_weights(whole.learn(14, reset_num_timesteps=False), stopped)
