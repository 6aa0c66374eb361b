"""Trained actors wait for new critics, however they came into the model."""

import io

import pytest
import torch as th

from sb3_marl import MADDPG, MASAC, load, make_vec_env
from tests.games import Game
from tests.helpers import same_weights

SMALL = {"buffer_size": 99, "learning_starts": 8, "batch_size": 8, "seed": 0}


def saved(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


def actor_weights(model):
    return {name: tensor.clone() for name, tensor in model.policy.actor.state_dict().items()}


def check_that_only_critics_learn(model):
    before = actor_weights(model)
    model.learn(24)
    critics = th.nn.utils.parameters_to_vector(model.policy.critic.parameters())
    model.learn(24)
    assert same_weights(actor_weights(model), before)
    assert not th.equal(th.nn.utils.parameters_to_vector(model.policy.critic.parameters()), critics)


@pytest.mark.parametrize("algorithm", [MADDPG, MASAC])
def test_the_actors_of_an_actors_only_file_wait(algorithm):
    model = algorithm("MlpPolicy", Game(), **SMALL).learn(16)
    check_that_only_critics_learn(load(saved(model, exclude=["critic"]), Game()))


def test_actors_that_are_carried_to_another_team_size_wait():
    def spread(n_agents):
        return make_vec_env("batched/simple_spread", env_kwargs={"N": n_agents, "entity_observations": True})

    model = MADDPG("EntityPolicy", spread(2), policy_groups="shared", **SMALL)
    with pytest.warns(UserWarning, match="Only the actors carry over"):
        carried = load(saved(model, include=["replay_buffer"]), spread(3))
    check_that_only_critics_learn(carried)


def test_the_actors_of_a_whole_checkpoint_do_not_wait():
    model = load(saved(MADDPG("MlpPolicy", Game(), **SMALL).learn(16)), Game())
    before = actor_weights(model)
    assert not same_weights(actor_weights(model.learn(24)), before)
