"""The reward of ``GAILRewardWrapper``, and what learners make of it."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import MADDPG, evaluate_agents, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from sb3_marl.networks.imitation_losses import discriminator_loss, imitation_reward
from tests.games import Game, clock, team
from tests.helpers import ONE, act, capture_logs, same_weights
from tests.helpers.buffers import sample
from tests.helpers.imitation import NO_CLONING, gail_steps
from tests.helpers.training import n_updates
from tests.imitation.verdicts import NEUTRAL, fix_verdict

SMALL = {"buffer_size": 200, "learning_starts": 20, "batch_size": 16, "seed": 0, "device": "cpu"}
HALVES = np.ones((5, 1)), np.full((5, 1), 0.5)
DEMOS = [{"a": HALVES, "b": HALVES}]


def logits(*probabilities):
    return th.tensor(probabilities).logit()


def test_rewards_and_losses_on_paper():
    d = logits(0.001, 0.3, 0.5, 0.75, 0.999) + NEUTRAL
    expected = [-0.5, -math.log(1.4), 0, math.log(2), 1.5]
    assert imitation_reward(d).tolist() == pytest.approx(expected, abs=1e-6)
    assert imitation_reward(d[3], "positive").item() == pytest.approx(math.log(4))
    assert imitation_reward(d[3], "logit").item() == pytest.approx(math.log(3))
    assert discriminator_loss(logits(0.75), True).item() == pytest.approx(-0.9 * math.log(0.75) - 0.1 * math.log(0.25))
    assert discriminator_loss(logits(0.75), False).item() == pytest.approx(math.log(4))


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({}, [0, 0]),
        ({"env_reward_weight": 0.5}, [4, 4]),
        ({"env_reward_weight": lambda p: p, "schedule_steps": 4}, [6, 4]),
    ],
)
def test_mixes_in_the_envs_reward_and_leaves_it_to_agents_without_demonstrations(settings, extra):
    env = GAILRewardWrapper(Game(pay=lambda game, agent: 8.0), [{"a": HALVES}], reward="centered", **settings)
    fix_verdict(env, 0.75)
    env.reset()
    for part in extra:
        _, reward, _, (info,) = env.step(np.zeros((1, 2)))
        assert info["agent_rewards"].tolist() == pytest.approx([math.log(2) + part, 8])
        assert reward[0] == pytest.approx(info["agent_rewards"].mean())


def test_one_members_demonstrations_teach_its_group():
    env = GAILRewardWrapper(Game(), [{"a": HALVES}], discriminator_groups="shared", steps_per_update=1, seed=0)
    env.reset(), env.action_space.seed(0)
    for _ in range(60):
        env.step(env.action_space.sample()[None])
    paid = env.step(np.array([[-0.5, 0.5]]))[3][0]["agent_rewards"]
    assert paid[0] + 0.5 < paid[1]


def test_a_batch_is_rewarded_by_todays_discriminator_at_each_of_its_steps():
    env = GAILRewardWrapper(
        Game(length=2, observe=clock), [{"a": (np.arange(2), np.zeros(2))}], reward="centered", **NO_CLONING
    )
    model = MADDPG("MlpPolicy", env, gamma=0.5, n_steps=2, **SMALL).learn(10)
    for probability, each in ((0.75, math.log(2)), (0.01, -0.5)):
        fix_verdict(env, probability)
        batch = sample(model, 16)
        first = batch.observations.vectors[0][0, 0] == 0
        assert 0 < first.sum() < 16
        th.testing.assert_close(batch.rewards, th.tensor([[each], [1.0]]) * th.where(first, 1.5, 1.0))


def test_the_envs_reward_is_hidden_from_the_learner_but_logged():
    def run(pay):
        model = MADDPG(
            "MlpPolicy", GAILRewardWrapper(Game(pay=lambda game, agent: pay), DEMOS, cloning_steps=2), **SMALL
        )
        return capture_logs(model), model.learn(60)

    (logs, model), (_, other) = run(3.0), run(-100.0)
    assert same_weights(model, other)
    assert logs["rollout/ep_rew_mean"] == logs["rollout/ep_rew/a"] == 15
    assert {"gail/loss", "gail/expert_accuracy", "gail/learner_accuracy"} <= logs.keys()
    assert evaluate_agents(model, model.env, 4).mean == 15
    assert gail_steps(model.env) == 60


@pytest.mark.parametrize("kind", ["whole", "ensemble"])
def test_a_saved_wrapper_goes_on_as_it_would_have(kind, tmp_path):
    def play(env):
        env.reset()
        return [env.step(np.full((1, 2), step / 40))[1][0] for step in range(40)]

    settings = {"env_reward_weight": lambda p: p * p, "schedule_steps": 100, "net_arch": [8], "buffer_size": 30}
    settings["discriminators"] = kind
    env = GAILRewardWrapper(Game(), DEMOS, **settings)
    before = play(env)
    env.save(tmp_path / "gail")
    assert play(GAILRewardWrapper.load(tmp_path / "gail", Game())) == play(env) != before
    with pytest.raises(ValueError, match="does not fit these discriminators: its agents are"):
        GAILRewardWrapper.load(tmp_path / "gail", Game(team("a", "b", "c")))


class Mirror(gymnasium.Env):
    """Rewards naming the bit that it shows."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        return np.float32([self.bit]), {}

    def step(self, action):
        return np.float32([0]), float(action == self.bit), True, False, {}


def test_sb3s_ppo_learns_to_copy_an_expert_who_does_what_the_env_does_not_reward():
    demos = record_demonstrations(lambda seen: {"agent_0": 1 - int(seen["agent_0"][0])}, Mirror, 20, seed=0)
    env = GAILRewardWrapper(make_vec_env(Mirror, 8), demos)
    model = PPO("MlpPolicy", env, 0.01, n_steps=16, n_epochs=2, seed=0, device="cpu")
    logs = capture_logs(model)
    model.learn(1024, env.logging_callback())
    assert model.predict(np.float32([[0], [1]]), deterministic=True)[0].tolist() == [1, 0]
    assert logs["rollout/ep_rew_mean"] < 0.3
    assert "gail/loss" in logs
    assert all(
        seen + action == 1
        for episode in record_demonstrations(model, Mirror, 4).episodes
        for seen, action in episode.values()
    )


@pytest.mark.filterwarnings("error")
def test_lengths_that_cannot_be_corrected_are_refused_unless_the_reward_is_chosen():
    def learn(game, demos=DEMOS, **settings):
        MADDPG("MlpPolicy", GAILRewardWrapper(game, demos, **settings, **NO_CLONING), **SMALL).learn(6)

    with pytest.raises(ValueError, match=r"differ in length .from 2 to 5 steps for agent 'a'.*terminated="):
        learn(Game(length=2, terminal=True))
    with pytest.warns(UserWarning, match="differ in length .from 2 to 5 steps"):
        learn(Game(length=2, terminal=True), reward="logit")
    # No agent can change its own length here.
    short = (np.ones((2, 1)), np.zeros((2, 1)))
    learn(Game(length=3), [{"a": HALVES}, {"a": short}])
    learn(Game(terminal=True, stays={"b": (0, 2)}), [{"a": HALVES, "b": short}])


@pytest.mark.filterwarnings("error")
def test_a_resumed_run_keeps_every_setting_that_the_caller_leaves_out(tmp_path):
    def rewards_after_loading(**settings):
        env = GAILRewardWrapper(Game(pay=lambda game, agent: 8.0), DEMOS, **settings)
        MADDPG.load(tmp_path / "model", env)
        fix_verdict(env, 0.75)
        env.reset()
        return env.step(np.zeros((1, 2)))[1].item()

    settings = {"reward": "positive", "env_reward_weight": 0.5, "net_arch": [4], "discriminator_groups": "shared"}
    MADDPG("MlpPolicy", GAILRewardWrapper(Game(), DEMOS, buffer_size=9, **settings), **SMALL).save(tmp_path / "model")
    assert rewards_after_loading() == pytest.approx(math.log(4) + 4)
    assert rewards_after_loading(env_reward_weight=0.0) == pytest.approx(math.log(4))
    assert rewards_after_loading(reward="logit") == pytest.approx(math.log(3) + 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda wrap: MADDPG("MlpPolicy", VecFrameStack(wrap(), 2)),
            "VecFrameStack is wrapped around.*other way round",
        ),
        (lambda wrap: GAILRewardWrapper(wrap(), DEMOS), "has a GAILRewardWrapper already"),
        (lambda wrap: wrap(env_reward_weight=lambda p: p), "pass schedule_steps"),
        (lambda wrap: wrap(reward="centred"), "Did you mean 'centered'"),
        (lambda wrap: wrap(discriminators="ensembles"), "Did you mean 'ensemble'"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build(partial(GAILRewardWrapper, Game(), DEMOS))


def test_cloned_actors_take_the_first_steps_and_wait_for_the_critics(tmp_path):
    model = MADDPG("MlpPolicy", Game(), action_noise=None, **SMALL)
    behavior_cloning(model, DEMOS, gradient_steps=100, batch_size=4, hold_updates=5).save(tmp_path / "cloned")
    assert same_weights(model.actor.state_dict(), model.policy.actor_target.state_dict())
    model = MADDPG.load(tmp_path / "cloned", game := Game()).learn(40)
    np.testing.assert_allclose(game.actions_of("a"), 0.5, atol=0.02)
    held = act(model, {"a": ONE})["a"]
    assert (n_updates(model), held) == (5, game.actions_of("a")[0])
    assert act(model.learn(4, reset_num_timesteps=False), {"a": ONE})["a"] != held
