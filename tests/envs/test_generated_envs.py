"""Generated envs: the replay buffer must hold what a plain record says that the env did."""

import copy
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

from sb3_marl import IDQN, MADDPG, make_vec_env
from tests.helpers.buffers import read

GAMMA = 0.5
leaves = st.sampled_from(
    [
        spaces.Box(-1, 1, (2,)),
        spaces.Box(-3, 5, (1, 2), np.float64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 4]),
        spaces.MultiBinary(2),
    ]
)


def nested(leaf):
    def containers(parts):
        dicts = st.dictionaries(st.sampled_from(["x", "b", "10"]), parts, min_size=1, max_size=2).map(spaces.Dict)
        return dicts | st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaf, containers, max_leaves=3)


@dataclass
class Script:
    spaces: dict
    #: For each episode and step, ``{agent: how it ends, if it is not there at the next step}``.
    episodes: list
    reuses_arrays: bool
    lists_the_dead: bool


@st.composite
def scripts(draw):
    ids = draw(st.lists(st.text(max_size=3) | st.integers(0, 12), min_size=1, max_size=4, unique=True))
    observed = nested(leaves | st.just(spaces.Box(0, 255, (4, 4, 3), np.uint8)))
    kinds = draw(st.lists(st.tuples(observed, nested(leaves)), min_size=1, max_size=2))
    step = st.dictionaries(st.sampled_from(ids), st.sampled_from(["terminated", "truncated", "both"]), min_size=1)
    return Script(
        {agent: draw(st.sampled_from(kinds)) for agent in ids},
        draw(st.lists(st.lists(step, min_size=1, max_size=5), min_size=1, max_size=3)),
        draw(st.booleans()),
        draw(st.booleans()),
    )


def overwrite(old, new):
    if isinstance(new, dict):
        return {key: overwrite(old[key], part) for key, part in new.items()}
    if isinstance(new, tuple):
        return tuple(map(overwrite, old, new))
    if isinstance(new, np.ndarray):
        old[...] = new
        return old
    return new


class Scripted(ParallelEnv):
    """Agents arrive, leave and return as the script says. ``record`` keeps a copy of every step."""

    metadata = {"name": "scripted"}

    def __init__(self, script):
        self.script, self.possible_agents = script, list(script.spaces)
        self.record, self.shown = [], {}

    def observation_space(self, agent):
        return self.script.spaces[agent][0]

    def action_space(self, agent):
        return self.script.spaces[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.remaining = list(self.script.episodes[self.rng.integers(len(self.script.episodes))])
        self.agents = list(self.remaining[0])
        return self._show(self.agents), {}

    def step(self, actions):
        endings = self.remaining.pop(0)
        assert actions.keys() == endings.keys()
        before = copy.deepcopy({agent: self.shown[agent] for agent in actions})
        self.agents = list(self.remaining[0]) if self.remaining else []
        listed = self.possible_agents if self.script.lists_the_dead else {**endings, **dict.fromkeys(self.agents)}
        gone = {agent: endings.get(agent, "terminated") for agent in listed if agent not in self.agents}
        terminated = {agent: gone.get(agent) in ("terminated", "both") for agent in listed}
        truncated = {agent: gone.get(agent) in ("truncated", "both") for agent in listed}
        observations = self._show(listed)
        # Rewards for those that do not act are the business of the matches below.
        rewards = {agent: int(self.rng.integers(1, 9)) if agent in actions else 0 for agent in listed}
        self.record.append(
            {
                "before": before,
                "actions": copy.deepcopy(actions),
                "rewards": rewards,
                "after": copy.deepcopy(observations),
                "dead": {agent for agent in actions if terminated[agent]},
                "cut": {agent for agent in actions if truncated[agent] and not terminated[agent]},
                "staying": set(self.agents),
            }
        )
        return observations, rewards, terminated, truncated, {}

    def _show(self, agents):
        for agent in agents:
            space = self.observation_space(agent)
            space.seed(int(self.rng.integers(2**31)))
            reused = self.script.reuses_arrays and agent in self.shown
            self.shown[agent] = overwrite(self.shown[agent], space.sample()) if reused else space.sample()
        return {agent: self.shown[agent] for agent in agents}


def assert_same(space, held, recorded):
    np.testing.assert_allclose(spaces.flatten(space, held), spaces.flatten(space, recorded), atol=1e-5)


def assert_row_holds(model, row, step):
    team, arrays = model.roster, model.replay_buffer.arrays
    now, later = ({key: arrays[f"{part}/{key}"] for key in team.fields} for part in ("observation", "next_observation"))
    assert {a for a in team.agents if now["team.present"][row, team.index[a]]} == step["actions"].keys()
    assert {a for a in team.agents if later["team.present"][row, team.index[a]]} == step["staying"] | step["cut"]
    for agent in step["staying"] | step["cut"]:
        assert_same(team.agent_spaces[agent][0], team.unpack(later, agent, row), step["after"][agent])
    joint = model.policy.unscale_action(arrays["actions"][row])
    for agent, action in step["actions"].items():
        observation_space, action_space = team.agent_spaces[agent]
        assert_same(observation_space, team.unpack(now, agent, row), step["before"][agent])
        assert_same(action_space, team.locate(agent)[0].action.unpack(joint[team.columns_of(agent)]), action)
        assert action_space.contains(action)


def window(record, start, n_steps):
    """Up to ``n_steps`` steps. It ends for all where an episode, an agent's time or the record does."""
    steps = []
    for step in record[start : start + n_steps]:
        steps.append(step)
        if step["cut"] or not step["staying"]:
            break
    return steps


def return_of(agent, steps):
    total, discount = 0.0, 1.0
    for step in steps:
        total, discount = total + discount * step["rewards"][agent], discount * GAMMA
        if agent in step["dead"]:
            return total, 0.0
    return total, discount


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(scripts(), st.integers(1, 3), st.integers(1, 4), st.sampled_from([7, 100]))
def test_the_buffer_holds_what_the_env_did(script, n_envs, n_steps, buffer_size):
    env = make_vec_env(lambda: Scripted(script), n_envs)
    options = {"learning_starts": 4, "gradient_steps": 0, "policy_kwargs": {"net_arch": []}, "seed": 0}
    model = MADDPG("MlpPolicy", env, buffer_size=buffer_size, device="cpu", **options).learn(10 * n_envs)
    records, team = env.get_attr("record"), model.roster
    numbers = np.arange(10 * n_envs)[-buffer_size:]
    batch = read(model, numbers % buffer_size, n_steps, GAMMA)
    for column, number in enumerate(numbers):
        time, copy_index = divmod(number, n_envs)
        steps = window(records[copy_index], time, n_steps)
        assert_row_holds(model, number % buffer_size, steps[0])
        last = read(model, np.array([number + (len(steps) - 1) * n_envs]) % buffer_size).next_observations
        for held, expected in zip(batch.next_observations.vectors, last.vectors, strict=True):
            assert held[..., column].equal(expected[..., 0])
        for agent in steps[0]["actions"]:
            place = team.index[agent], column
            assert (batch.rewards[place].item(), batch.discounts[place].item()) == return_of(agent, steps)


PLAYERS = "abc"


@dataclass
class Turn:
    acts: set
    #: Who is terminated after it, and who is given an observation without having to act next.
    dies: set
    sees: set
    rewards: dict


@dataclass
class Match:
    turns: list
    has_turns: bool
    times_out: bool
    #: Whether the last step reports those that wait too, or only those that acted.
    reports_all: bool


@st.composite
def matches(draw):
    some = st.sets(st.sampled_from(PLAYERS))
    n_turns = draw(st.integers(2, 8))
    if draw(st.booleans()):
        rates = {"a": 1, "b": draw(st.integers(1, 3)), "c": draw(st.integers(2, 4))}
        acts = [{agent for agent in PLAYERS if time % rates[agent] == 0} for time in range(n_turns)]
    else:
        most = draw(st.sampled_from([1, 3]))
        acts = [draw(st.sets(st.sampled_from(PLAYERS), min_size=1, max_size=most)) for _ in range(n_turns)]
    turns = [
        Turn(
            acts=now,
            dies=draw(st.sets(st.sampled_from(PLAYERS), max_size=1)) - following,
            sees=draw(some),
            rewards=draw(st.dictionaries(st.sampled_from(PLAYERS), st.integers(1, 8))),
        )
        for now, following in zip(acts, [*acts[1:], set()], strict=True)
    ]
    return Match(turns, draw(st.booleans()), draw(st.booleans()), draw(st.booleans()))


class Played(ParallelEnv):
    """Plays the same match again and again. An observation is the number of steps so far."""

    possible_agents = list(PLAYERS)

    def __init__(self, match):
        self.match = match
        self.metadata = {"has_turns": match.has_turns}

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = sorted(self.match.turns[0].acts)
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        turn = self.match.turns[self.time]
        assert actions.keys() == turn.acts
        self.time += 1
        terminated = dict.fromkeys(turn.dies, True)
        truncated = {}
        if self.time < len(self.match.turns):
            self.agents = sorted(self.match.turns[self.time].acts)
        else:
            self.agents = []
            reported = PLAYERS if self.match.reports_all else turn.acts
            (truncated if self.match.times_out else terminated).update(dict.fromkeys(reported, True))
        observations = dict.fromkeys([*self.agents, *turn.sees], np.array([self.time], float))
        return observations, turn.rewards, terminated, truncated, {}


def transition_of(agent, match, start):
    """The discounted reward, the discount, and the next observation if there is a value to bootstrap from."""
    reward = 0.0
    has_died = False
    last_seen = start
    for time in range(start, len(match.turns)):
        turn = match.turns[time]
        if time > start and agent in turn.acts:
            return (reward, 0.0, None) if has_died else (reward, GAMMA ** (time - start), time)
        reward += GAMMA ** (time - start) * turn.rewards.get(agent, 0)
        has_died = has_died or agent in turn.dies
        if agent in turn.sees:
            last_seen = time + 1
    if has_died or not match.times_out:
        return reward, 0.0, None
    last = match.turns[-1]
    is_reported = match.reports_all or agent in last.acts
    # If all who acted last have died, nothing tells that the time was up.
    if is_reported or (last_seen > start and last.acts - last.dies):
        return reward, GAMMA ** (len(match.turns) - start), last_seen
    return reward, 0.0, None


@settings(max_examples=50, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(matches(), st.integers(1, 2))
def test_a_transition_runs_from_one_decision_to_the_next(match, n_envs):
    n_rows = 2 * len(match.turns) * n_envs
    options = {"learning_starts": n_rows, "gamma": GAMMA, "policy_kwargs": {"net_arch": []}, "seed": 0}
    env = make_vec_env(lambda: Played(match), n_envs)
    model = IDQN("MlpPolicy", env, buffer_size=n_rows, device="cpu", **options).learn(n_rows)
    # Where agents that acted together next act apart, a sample counts for only some of them. So each is read often.
    n_reads = 40
    batch = read(model, np.arange(n_rows).repeat(n_reads), 1, GAMMA)
    counted = batch.observations.counted.numpy().reshape(len(PLAYERS), n_rows, n_reads) > 0
    for row in range(n_rows):
        start = row // n_envs % len(match.turns)
        for index, agent in enumerate(PLAYERS):
            assert counted[index, row].any() == (agent in match.turns[start].acts)
            if counted[index, row].any():
                column = row * n_reads + counted[index, row].argmax()
                reward, discount, next_obs = transition_of(agent, match, start)
                assert batch.rewards[index, column] == reward
                assert batch.discounts[index, column] == discount
                assert next_obs is None or batch.next_observations.vectors[0][index, 0, column] == next_obs
