"""The batched particle tasks beside the installed mpe2."""

import importlib
import inspect
from pkgutil import resolve_name

import numpy as np
import pytest

from sb3_marl import MADDPG, evaluate_agents, make_vec_env
from sb3_marl.envs.make import BATCHED_TASKS
from sb3_marl.tasks import BatchedTask
from sb3_marl.utils.validation import keyword_defaults
from tests.helpers.envs import report_state

VERSIONS = {
    "simple_spread": 4,
    "simple_speaker_listener": 4,
    "simple_reference": 3,
    "simple_adversary": 3,
    "simple_push": 3,
    "simple_tag": 4,
    "simple_crypto": 3,
    "simple_world_comm": 3,
}
OTHER_ARGUMENTS = [
    ("simple_spread", {"N": 5, "local_ratio": 0.2, "max_cycles": 12}),
    ("simple_spread", {"N": 1, "terminate_on_success": True}),
    ("simple_reference", {"local_ratio": 0.9}),
    ("simple_adversary", {"N": 3}),
    ("simple_tag", {"num_good": 2, "num_adversaries": 1, "num_obstacles": 0}),
    ("simple_tag", {"terminate_on_success": True}),
    ("simple_world_comm", {"num_good": 1, "num_adversaries": 1, "num_obstacles": 0, "num_forests": 0}),
    ("simple_world_comm", {"num_good": 3, "num_adversaries": 2, "num_food": 1, "num_forests": 3}),
]
CASES = [(name, {}, continuous) for name in VERSIONS for continuous in (False, True)]
# How actions are read does not depend on these arguments, so each is tried with one kind.
CASES += [(name, arguments, index % 2 == 1) for index, (name, arguments) in enumerate(OTHER_ARGUMENTS)]
N_COPIES = 4


def mpe2_module(name):
    return importlib.import_module(f"mpe2.{name}_v{VERSIONS[name]}")


def choose(env, copy, rng):
    """Random actions, except that odd copies crowd onto one landmark and copy 2 runs off the screen."""
    world, actions = env.unwrapped.world, {}
    for agent in world.agents:
        space = env.action_space(agent.name)
        space.seed(int(rng.integers(2**31)))
        action = space.sample()
        if agent.movable and copy:
            target = world.landmarks[-1].state.p_pos if world.landmarks else np.zeros(2)
            x, y = (1.0, 0.5) if copy == 2 else 3 * (target - agent.state.p_pos) - agent.state.p_vel
            move = np.clip([0, -x, x, -y, y], 0, 1)
            if space.shape:
                action[:5] = move
            else:
                action += move.argmax() - action % 5
        actions[agent.name] = action if space.shape else int(action)
    return actions


def count_contacts(world):
    solid = [entity for entity in world.entities if entity.collide]
    return sum(
        np.linalg.norm(a.state.p_pos - b.state.p_pos) < a.size + b.size
        for i, a in enumerate(solid)
        for b in solid[:i]
        if a.movable or b.movable
    )


def assert_same_observations(team, batched, real):
    for agent, expected in real.items():
        np.testing.assert_allclose(team.unpack(batched, agent, 0), expected, atol=1e-5, err_msg=agent)


@pytest.mark.parametrize(("name", "arguments", "continuous"), CASES, ids=str)
def test_equal_seeds_and_actions_give_mpe2s_episodes(name, arguments, continuous):
    arguments = {**arguments, "continuous_actions": continuous}
    task = resolve_name(BATCHED_TASKS[f"batched/{name}"])(N_COPIES, **arguments)
    envs = [mpe2_module(name).parallel_env(**arguments) for _ in range(N_COPIES)]
    team, rng = task.sb3_marl_roster, np.random.default_rng(0)
    assert team.agent_spaces == {
        a: (envs[0].observation_space(a), envs[0].action_space(a)) for a in task.possible_agents
    }
    assert task.possible_agents == envs[0].possible_agents

    report_state(task)
    task.seed(7)
    batched = task.reset()
    for copy, env in enumerate(envs):
        assert_same_observations(team, {k: v[copy, None] for k, v in batched.items()}, env.reset(seed=7 + copy)[0])

    contacts = terminations = 0
    while playing := {copy: choose(env, copy, rng) for copy, env in enumerate(envs) if env.agents}:
        joint = np.zeros((N_COPIES, team.action_size), np.float32)
        for copy, actions in playing.items():
            joint[copy] = np.concatenate([np.ravel(actions[agent]) for agent in team.agents])
        batched, _, dones, infos = task.step(joint)
        for copy, actions in playing.items():
            env, info = envs[copy], infos[copy]
            observations, rewards, terminated, truncated, _ = env.step(actions)
            shown = info["terminal_observation"] if dones[copy] else {k: v[copy] for k, v in batched.items()}
            assert_same_observations(team, {key: array[None] for key, array in shown.items()}, observations)
            np.testing.assert_allclose(shown["team.state"], env.state(), atol=1e-5)
            np.testing.assert_allclose(info["agent_rewards"], [rewards[a] for a in team.agents], atol=1e-5)
            assert info["agent_terminated"].tolist() == [terminated[a] for a in team.agents]
            assert info["agent_truncated"].tolist() == [truncated[a] for a in team.agents]
            assert dones[copy] == (not env.agents)
            contacts += count_contacts(env.unwrapped.world)
            terminations += any(terminated.values())

    assert bool(terminations) == ("terminate_on_success" in arguments)
    assert bool(contacts) == (sum(entity.collide for entity in envs[0].unwrapped.world.entities) > 1)


@pytest.mark.parametrize("name", VERSIONS)
def test_takes_each_of_mpe2s_arguments_with_its_default(name):
    task = resolve_name(BATCHED_TASKS[f"batched/{name}"])
    theirs = {p.name: p.default for p in inspect.signature(mpe2_module(name).raw_env).parameters.values()}
    only_ours = {"entity_observations": False, "physics": "mpe2"}
    assert keyword_defaults(task, below=BatchedTask) | task.lacks | {"benchmark_data": False} == theirs | only_ours
    task(1, **theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"curriculum": True}, "does not support curriculum=True.*real mpe2"),
        ({"num_agent_neighbors": 1}, "does not support num_agent_neighbors"),
        ({"benchmark_data": True}, "does not support benchmark_data"),
        ({"max_cycle": 5}, "Did you mean 'max_cycles'"),
        ({"N": 0}, "N must be a whole number of at least 1"),
        ({"local_ratio": 2}, "local_ratio must be .* at most 1"),
        ({"continuous_actions": "no"}, "continuous_actions must be True or False"),
    ],
)
def test_refuses_what_it_cannot_honour(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_vec_env("batched/simple_spread", env_kwargs=arguments)


# Each task's spaces and numbers are compared above. These have one role, unlike spaces, and an agent order to keep.
@pytest.mark.parametrize("name", ["simple_spread", "simple_speaker_listener", "simple_crypto"])
def test_a_team_trained_on_one_scores_the_same_on_the_other(name):
    batched = make_vec_env(f"batched/{name}", 2)
    model = MADDPG("MlpPolicy", batched, learning_starts=40, batch_size=16, buffer_size=100, seed=0).learn(60)
    real = mpe2_module(name).parallel_env()
    ours, theirs = (evaluate_agents(model, env, 2, seed=3) for env in (batched, real))
    for agent, returns in theirs.returns.items():
        np.testing.assert_allclose(ours.returns[agent], returns, atol=1e-4)
    model.set_env(real)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 68


@pytest.mark.parametrize("name", VERSIONS)
def test_draws_each_copy_as_it_is_now(name):
    env = make_vec_env(f"batched/{name}", 2, seed=0, env_kwargs={"render_mode": "rgb_array"})
    env.reset()
    first, second = env.get_images()
    for _ in range(2):
        env.step(np.ones((2, *env.action_space.shape), int))
    assert (first.shape, first.dtype) == ((480, 480, 3), np.uint8)
    assert (first != second).any()
    assert (first != env.get_images()[0]).any()
