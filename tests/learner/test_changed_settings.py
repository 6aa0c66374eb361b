"""Settings that change after a model is built either take effect or are refused."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise

from sb3_marl import MADDPG, make_vec_env
from tests.games import Game, team
from tests.helpers import ONE, act, finite, same_weights
from tests.helpers.networks import set_sb3_sigma


def small(env=None, **settings):
    return MADDPG("MlpPolicy", env or Game(), **{"buffer_size": 99, "learning_starts": 8, "batch_size": 8, **settings})


def reloaded(model, env=None, **changes):
    model.save(file := io.BytesIO(), include=["replay_buffer"])
    return MADDPG.load(file, env, **changes)


def test_policy_kwargs_are_merged_into_the_saved_ones():
    model = small(policy_kwargs={"activation_fn": th.nn.Tanh}).learn(16)
    decayed = reloaded(model, Game(), policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1}})
    np.testing.assert_equal(act(decayed, {"a": ONE * 3}), act(model, {"a": ONE * 3}))
    assert decayed.actor.optimizer.param_groups[0]["weight_decay"] == 0.1
    assert finite(reloaded(model, Game(), custom_objects={"optimizer_class": th.optim.RMSprop}).learn(16))


def test_a_change_of_structure_is_refused_by_learn_and_kept_out_of_files():
    groups = {"pair": ["a", "b"]}
    model = small(Game(team("a", "b", "c")), policy_groups=groups).learn(16)
    groups["pair"][1], model.buffer_size = "c", 5
    with pytest.raises(ValueError, match="policy_groups has changed.*build a new model"):
        model.learn(4)
    np.testing.assert_equal(act(reloaded(model), {"c": ONE}), act(model, {"c": ONE}))


class CalmDown(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 20:
            set_sb3_sigma(self.model.action_noise, 0)
            self.model.learning_rate = 0.0
        return True


def test_noise_and_rate_follow_a_callback():
    game = Game()
    small(game, action_noise=NormalActionNoise(np.zeros(1), np.ones(1))).learn(40, CalmDown())
    assert np.std(game.actions_of("a")[10:20]) > 0.1
    assert np.std(game.actions_of("a")[21:]) < 1e-6


def test_an_overridden_schedule_is_saved():
    model = small()
    model.lr_schedule = lambda progress: progress / 4
    assert reloaded(model).lr_schedule(0.5) == pytest.approx(0.125)


def spread(**arguments):
    return make_vec_env("batched/simple_spread", 2, env_kwargs=arguments)


def test_a_new_seed_or_task_is_not_overwritten_by_the_saved_one():
    model = small(spread(), seed=0).learn(16)
    first, second = (reloaded(model, spread(), seed=s).learn(8, reset_num_timesteps=False) for s in (1, 2))
    assert not same_weights(first, second)
    with pytest.warns(UserWarning, match="goes on with new episodes"):
        reloaded(model, spread(local_ratio=0.1)).learn(2, reset_num_timesteps=False)


def test_parameters_do_not_go_to_agents_in_another_order(tmp_path):
    small().save(tmp_path / "model")
    with pytest.raises(ValueError, match="each other's weights"):
        small(Game(team("b", "a"))).set_parameters(tmp_path / "model")


def test_sb3s_other_arguments_pass_at_their_defaults():
    options = {"net_arch": None, "share_features_extractor": False, "normalize_images": True}
    model = small(
        optimize_memory_usage=False, policy_kwargs=options, replay_buffer_kwargs={"handle_timeout_termination": True}
    )
    assert same_weights(reloaded(model.learn(12)), model)
    with pytest.raises(ValueError, match="optimize_memory_usage=True is not supported"):
        small(optimize_memory_usage=True)


def test_a_bad_argument_of_load_is_named_and_not_blamed_on_the_file():
    with pytest.raises(ValueError, match="^policy_kwargs must be a dict"):
        reloaded(small(), policy_kwargs=None)


@pytest.mark.filterwarnings("error")
def test_a_large_team_with_default_critics_is_warned_before_they_are_built():
    crowd = Game(team(*range(300), observed=spaces.Box(-1, 1, (20,))))
    with pytest.raises(UserWarning, match="about 121 million weights.*pooled_critic.*policy_groups"):
        small(crowd)
    small(crowd, policy_groups="shared")
    small(crowd, critic_scope="self")
