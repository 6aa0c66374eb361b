"""What the buffers hold at time limits and terminations, and for agents that come and go."""

import numpy as np
import pytest

from sb3_marl import GASIL, IDQN, MADDPG, MAPPO, MASAC, QMIX, VDN, make_vec_env
from sb3_marl.extend import OnPolicyLearner
from tests.families import action_for, each_base, each_family, each_of
from tests.games import Game, clock, noise, team
from tests.helpers import finite, same_weights
from tests.helpers.buffers import advantages, episode_buffer, stored
from tests.helpers.networks import first_layer
from tests.samples import MENAGERIE


@pytest.mark.parametrize(
    ("n_steps", "following", "discounts"),
    [(1, [1, 2, 3], [0.5, 0.5, 0.5]), (2, [2, 3, 3], [0.25, 0.25, 0.5]), (5, [3, 3, 3], [0.125, 0.25, 0.5])],
)
def test_the_last_step_is_kept_with_its_own_observation(make_model, n_steps, following, discounts):
    model = make_model(Game(length=3, observe=clock), gamma=0.5, n_steps=n_steps).learn(6)
    batch = stored(model, n_steps)
    assert batch.observations.vectors[0][0, 0].tolist() == [0, 1, 2] * 2
    assert batch.next_observations.vectors[0][0, 0].tolist() == following * 2
    assert batch.discounts[0].tolist() == discounts * 2


def test_a_death_counts_its_last_reward_once_and_the_others_go_on(make_model):
    game = Game(length=10, stays={"a": (0, 3)}, pay=lambda game, agent: game.t)
    batch = stored(make_model(game, gamma=0.5).learn(10), n_steps=2)
    assert batch.observations.acting.tolist() == [[1] * 3 + [0] * 7, [1] * 10]
    assert batch.rewards[0].tolist() == [1 + 2 / 2, 2 + 3 / 2, 3] + [0] * 7
    assert batch.discounts[0, :3].tolist() == [0.25, 0, 0]
    assert batch.rewards[1].tolist() == [t + (t + 1) / 2 for t in range(1, 10)] + [10]
    assert batch.discounts[1].tolist() == [0.25] * 9 + [0.5]


@each_base
def test_a_late_agent_acts_and_is_counted_only_while_present(make_model, algorithm):
    game = Game(length=6, observe=clock, stays={"b": (2, 4)}, pay=lambda game, agent: 3.0)
    model = make_model(game, replay={"train_freq": 6}).learn(36)
    assert {t for t, actions in game.history if "b" in actions} == {2, 3}
    assert model.policy.normalizer.blocks[0].shift.flatten().tolist() == [2.5, 2.5]
    assert model.policy.normalizer.blocks[0].scale[1].item() == pytest.approx(2.0)
    if not issubclass(algorithm, OnPolicyLearner):
        assert model.policy.reward_moments.scale.flatten().tolist() == pytest.approx([1 / 3, 1 / 3])
    assert finite(model)


@each_of(MADDPG, MASAC, IDQN, QMIX)
@pytest.mark.parametrize("options", [{}, {"batch_norm": True}, {"pooled_critic": True}], ids=str)
def test_what_is_stored_for_an_absent_agent_changes_nothing(make_model, algorithm, options):
    if issubclass(algorithm, IDQN) and "pooled_critic" in options:
        options = {"layer_norm": True}

    def trained(filler):
        game = Game(team("a", "b", "c", action=action_for(algorithm)), length=6, observe=clock, stays={"b": (2, 4)})
        model = make_model(game, policy_kwargs=options, learning_starts=100).learn(12)
        arrays = model.replay_buffer.arrays
        absent = ~arrays["observation/team.present"][:, 1]
        # A mixer adds up rewards, and relies on an absent agent's being stored as 0.
        for name in ("observation/block0.vector", "actions", "rewards")[: 2 if issubclass(algorithm, VDN) else 3]:
            arrays[name][absent, 1] = filler
        model.train(4, 16)
        return model

    assert same_weights(trained(0.0), trained(1.0))


@each_family
def test_an_agent_that_never_appears_keeps_its_first_actor(make_model, algorithm):
    model = make_model(Game(team("a", "b", action=action_for(algorithm)), stays={"b": (99, 100)}))
    first = [{name: view.clone() for name, view in model.policy.actor.agent_state(index).items()} for index in (0, 1)]
    model.learn(30)
    assert [same_weights(model.policy.actor.agent_state(index), first[index]) for index in (0, 1)] == [False, True]


@each_of(MAPPO)
def test_advantages_end_with_each_agents_own_episode(make_model):
    """V is the step count plus 10. b joins at 1 and dies at 3; a is cut off at 4, and then by the rollout's end."""
    game = Game(length=4, observe=clock, stays={"b": (1, 3)}, pay=lambda game, agent: game.t)
    plain = {"net_arch": [], "normalize_observations": False, "normalize_values": False}
    model = make_model(game, policy_kwargs=plain, critic_scope="self", gamma=0.5, gae_lambda=0.5, n_steps=5)
    layer = first_layer(model.policy.critic[0])
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(10)
    model.learn(5, lambda _locals, _globals: not model.rollout_buffer.full)
    errors = [1 + 11 / 2 - 10, 2 + 12 / 2 - 11, 3 + 13 / 2 - 12, 4 + 14 / 2 - 13]
    a = [sum(error / 4**ahead for ahead, error in enumerate(errors[step:])) for step in range(4)] + errors[:1]
    b = [0, errors[1] + (3 - 12) / 4, 3 - 12, 0, 0]
    np.testing.assert_allclose(advantages(model)[:, 0].T, [a, b])


@each_of(MAPPO)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_what_a_rollout_holds_for_an_absent_agent_changes_nothing(make_model, policy):
    def trained(filler):
        def spoil(_locals, _globals):
            arrays = model.rollout_buffer.arrays
            for name in ("block0.vector", "actions", "log_probs", "values"):
                arrays[name][~arrays["team.present"][..., 1], 1] = filler
            # A reward after its death belongs to an agent's last decision, but one before its arrival to none.
            if model.num_timesteps == 2:
                arrays["rewards"][:2, :, 1] = filler
            return True

        model = make_model(Game(team("a", "b", "c"), length=6, observe=clock, stays={"b": (2, 4)}), policy)
        return model.learn(12, spoil)

    assert same_weights(trained(0.0), trained(1.0))


@each_base
def test_nothing_is_padded_and_images_stay_bytes(make_model):
    model = make_model(Game({name: MENAGERIE[name] for name in ("speaker", "listener", "pixels")}, observe=noise))
    held = {name.split("/")[-1]: array for name, array in getattr(model, model.extras[0]).arrays.items()}
    assert (held["block0.vector"].shape[-2:], held["block0.vector"].dtype) == ((1, 3), np.float32)
    assert (held["block1.vector"].shape[-2:], held["block1.vector"].dtype) == ((1, 11), np.float32)
    assert (held["block2.image0"].shape[-4:], held["block2.image0"].dtype) == ((1, 8, 6, 3), np.uint8)


def test_gasils_first_episode_in_more_envs_holds_no_steps_from_before():
    model = GASIL("MlpPolicy", Game(length=3, observe=clock), buffer_size=99).learn(2)
    model.set_env(make_vec_env(lambda: Game(length=3, observe=clock), 2))
    assert [len(episode["rewards"]) for episode in episode_buffer(model.learn(6)).recent] == [3, 3]
