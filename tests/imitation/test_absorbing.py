"""The correction for episodes that end early."""

import math

import gymnasium
import numpy as np
import pytest

from sb3_marl import IDQN, evaluate_agents, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper, Trajectory, record_demonstrations
from tests.games import Game, noise, team
from tests.helpers.imitation import NO_CLONING, gail_trainer, rewards_in_form
from tests.imitation.verdicts import fix_verdict

FROZEN = {"steps_per_update": 1000, "buffer_size": 10**6}


def shown(n_steps, terminates):
    flags = [False] * (n_steps - 1) + [terminates]
    return Trajectory(np.ones(n_steps), np.zeros(n_steps), terminated=flags)


def last_rewards(env, n_steps):
    fix_verdict(env, 0.75)
    env.reset()
    for _ in range(n_steps):
        info = env.step(np.zeros((1, 2)))[3][0]
    return info["agent_rewards"].tolist()


@pytest.mark.filterwarnings("error")
def test_each_steps_reward_is_its_logit_less_that_of_the_absorbing_state():
    """The learner terminates once in 4 steps. Expert a does so once in 2, and expert b never."""
    demos = [{"a": shown(2, True), "b": shown(5, False)}]

    def rewards(**settings):
        return last_rewards(GAILRewardWrapper(Game(length=4, terminal=True), demos, **FROZEN, **settings), 4)

    expected = [math.log(3) - math.log(0.501 / 0.251), math.log(3) - math.log(0.001 / 0.251)]
    assert rewards() == pytest.approx(expected, abs=1e-4)
    pooled = math.log(3) - math.log((1 / 7 + 0.001) / 0.251)
    assert rewards(discriminator_groups="shared") == pytest.approx([pooled] * 2, abs=1e-4)
    with pytest.warns(UserWarning, match="differ in length"):
        assert rewards(reward="logit") == pytest.approx([math.log(3)] * 2)


def test_time_limits_and_demonstrations_that_do_not_tell_of_terminations_change_nothing():
    timed = GAILRewardWrapper(Game(length=4), [{"a": shown(4, False)}], **FROZEN)
    untold = GAILRewardWrapper(Game(length=4, terminal=True), [{"a": tuple(shown(4, True))}], **FROZEN)
    assert last_rewards(timed, 4)[0] == pytest.approx(math.log(3))
    assert last_rewards(untold, 4)[0] == pytest.approx(math.log(3))


def test_a_saved_wrapper_remembers_the_learners_terminations(tmp_path):
    env = GAILRewardWrapper(Game(length=4, terminal=True), [{"a": shown(2, True)}], **FROZEN)
    last_rewards(env, 4)
    env.save(tmp_path / "gail")
    loaded = GAILRewardWrapper.load(tmp_path / "gail", Game(length=4, terminal=True))
    assert last_rewards(loaded, 1)[0] == pytest.approx(math.log(3) - math.log(0.501 / 0.201), abs=1e-4)


@pytest.mark.parametrize(("kind", "forms"), [("whole", [None, "logit", "centered"]), ("ensemble", [None])])
def test_a_learner_that_is_the_expert_earns_nothing_and_so_gains_nothing_by_ending(kind, forms):
    """Both sides see noise and act at random."""

    def game():
        return Game(team("a", "b", observed=gymnasium.spaces.MultiBinary(2)), observe=noise, length=50)

    rng = np.random.default_rng(0)
    demos = [{agent: (rng.integers(2, size=(50, 2)), rng.uniform(-1, 1, 50)) for agent in "ab"} for _ in range(40)]
    settings = {"net_arch": [4], "learning_rate": 0.005, "steps_per_update": 2, "seed": 0}
    env = GAILRewardWrapper(make_vec_env(game, 4, seed=0), demos, discriminators=kind, **settings)
    if kind == "ensemble":
        # The loss cannot see that the peers' biases differ.
        gail_trainer(env).pair_weights.bias.data[:, 0] += gail_trainer(env).pair_weights.bias.new_tensor([1, -1])
    env.reset()
    rewards = []
    for _ in range(80):
        actions = rng.uniform(-1, 1, (4, 2)).astype(np.float32)
        observation = env.step(actions)[0]
        rewards.append([rewards_in_form(env, form, observation, actions)[0] for form in forms])
    np.testing.assert_allclose(np.mean(rewards[40:], axis=0), 0, atol=0.05)


class Corridor(gymnasium.Env):
    """Action 1 is a step towards the exit, which ends the episode, and action 0 is a step back."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.place = 0
        self.n_steps = 0
        return self.place, {}

    def step(self, action):
        self.place = max(self.place + (1 if action else -1), 0)
        self.n_steps += 1
        return self.place, 0.0, self.place == 3, self.n_steps == 20, {}


@pytest.mark.filterwarnings("ignore:Episodes differ")
@pytest.mark.parametrize(("reward", "length"), [("absorbing", 3), ("positive", 20)])
def test_an_imitator_leaves_with_its_expert_where_a_positive_reward_makes_it_linger(reward, length):
    demos = record_demonstrations(lambda seen: {"agent_0": 1}, Corridor, 2)
    env = GAILRewardWrapper(make_vec_env(Corridor, 16), demos, reward=reward, net_arch=[8], batch_size=32, **NO_CLONING)
    settings = {"learning_rate": 0.01, "gradient_steps": 2, "batch_size": 64, "learning_starts": 160, "tau": 0.3}
    model = IDQN("MlpPolicy", env, buffer_size=2000, seed=0, device="cpu", **settings).learn(1280)
    assert evaluate_agents(model, Corridor, 1).lengths.tolist() == [length]
