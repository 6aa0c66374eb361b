"""``model.actor_module(agent)`` is an ordinary torch module that acts as ``predict`` does."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import HAPPO, IDQN, MADDPG, MAPPO, MASAC, make_vec_env, zoo
from tests.deployment.actors import MIXED, NESTED, OFF, ON, PIXELS, check_module, game, shaken, with_every_layer
from tests.games import Game, noise
from tests.helpers import act, same_weights, weights
from tests.samples import MENAGERIE

VECTOR = Box(-1, 1, (3,))


def test_nested_spaces_and_a_shared_actor_that_knows_its_agent():
    options = {"policy_groups": "shared", "policy_kwargs": {"agent_index": True, "batch_norm": True}}
    check_module(shaken(MADDPG("MlpPolicy", game(NESTED, MIXED), **options, **OFF)), "b")


def test_every_kind_of_space():
    model = shaken(MAPPO("MultiInputPolicy", Game(MENAGERIE, observe=noise), policy_kwargs={"net_arch": [8]}, **ON))
    for agent in MENAGERIE:
        check_module(model, agent, varies=False)


def test_stacked_images():
    env = VecFrameStack(make_vec_env(game(PIXELS, MIXED["push"])), 2)
    check_module(shaken(MASAC("CnnPolicy", env, **OFF)), "c")


def test_flattened_images_whole_numbers_and_the_target_actor():
    env = game(Tuple([Box(0, 255, (4, 3), np.uint8), PIXELS, Discrete(2)]), Box(-90, 90, (2, 1), np.int32))
    options = {"activation_fn": th.nn.SiLU, "act_with_target": True}
    check_module(shaken(MADDPG("MlpPolicy", env, policy_kwargs=options, **OFF)), "b")


def test_an_image_beside_a_mask():
    observed = Dict(view=Box(0, 255, (2, 6, 6), np.uint8), action_mask=MultiBinary(30))
    check_module(shaken(IDQN("MultiInputPolicy", game(observed, Discrete(30)), **OFF)), "b")


@pytest.mark.parametrize("algorithm", [MAPPO, HAPPO])
def test_a_memory_unbounded_actions_and_a_mask_of_its_own(algorithm):
    env = game(VECTOR, Tuple([Box(-np.inf, np.inf, (2,)), Discrete(4)]))
    model = shaken(algorithm("MlpLstmPolicy", env, policy_kwargs={"layer_norm": True}, **ON))
    check_module(model, "b", masks=np.eye(4, dtype=bool)[np.arange(20) % 4])

    module = model.actor_module("b")
    observation = th.ones(2, 3)
    th.testing.assert_close(module(observation), module(observation, th.zeros(2, module.state_size)))


def test_entities_with_a_memory_lidar_and_picks():
    check_module(zoo.load("mappo", "hide_and_seek"), "hider_1")


def test_every_layer_of_a_spec_also_after_pickling():
    model = with_every_layer()
    file = io.BytesIO()
    th.save(model.actor_module("c"), file)
    file.seek(0)
    check_module(model, "c", ~np.eye(3, dtype=bool)[np.arange(20) % 3], th.load(file, weights_only=False))


def test_a_q_network_over_entities():
    env = make_vec_env("batched/simple_world_comm", env_kwargs={"entity_observations": True})
    check_module(shaken(IDQN("EntityPolicy", env, policy_groups="by_role", **OFF)), "adversary_2")


def test_the_module_and_the_model_learn_apart():
    model = shaken(MADDPG("MultiInputPolicy", game(Dict(own=VECTOR, view=PIXELS), VECTOR), max_grad_norm=0.1, **OFF))
    module = model.actor_module("b")
    assert 3 * sum(p.numel() for p in module.parameters()) == sum(p.numel() for p in model.policy.actor.parameters())
    observation = {"own": th.ones(2, 3), "view": th.full((2, *PIXELS.shape), 99, dtype=th.uint8)}
    before = module(observation)
    model.learn(12)
    assert th.equal(module(observation), before)

    models_weights = weights(model)
    module(observation).sum().backward()
    th.optim.SGD(module.parameters(), lr=0.1).step()
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert not th.equal(module(observation), before)
    assert same_weights(model, models_weights)


def test_state_dicts_and_function_transforms():
    model = shaken(MADDPG("MlpPolicy", game(VECTOR, MIXED["push"]), **OFF))
    module = model.actor_module("a")
    module.load_state_dict(model.actor_module("c").state_dict())
    check_module(model, "c", module=module)

    observation = np.float32([[0.1, -0.2, 0.3]])
    slope = th.func.jacrev(module)(th.as_tensor(observation))[0, :, 0, 0].detach()
    step = np.float32([1e-3, 0, 0])
    change = act(model, {"c": observation + step})["c"] - act(model, {"c": observation - step})["c"]
    np.testing.assert_allclose(slope, change[0] / 2e-3, atol=0.01)
    assert slope.abs().max() > 0.05


def test_refusals():
    model = MADDPG("MlpPolicy", game(Dict(own=VECTOR), VECTOR))
    with pytest.raises(ValueError, match="Name the agent to export: one of 'a', 'b'"):
        model.actor_module()
    with pytest.raises(ValueError, match="Unknown agent 'x'"):
        model.actor_module("x")
    with pytest.raises(ValueError, match="only a Box observation"):
        MADDPG("MlpPolicy", VecFrameStack(make_vec_env(game(NESTED, MIXED)), 2)).actor_module("a")

    module = model.actor_module("a")
    good = {"own": th.ones(1, 3)}
    for arguments, message in (
        ([th.ones(1, 3)], r"has no entry \['own'\]"),
        ([{"own": th.ones(3)}], r"of shape \[batch, 3\], not one of shape \[3\]"),
        ([{"own": np.ones((1, 3))}], "not a ndarray"),
        ([good, th.ones(1, 2)], "has no LSTM"),
        ([good, None, th.ones(1, 2)], "no discrete actions"),
    ):
        with pytest.raises(ValueError, match=message):
            module(*arguments)
