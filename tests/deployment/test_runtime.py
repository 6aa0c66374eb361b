"""An exported team acts as ``predict`` does, and refuses what that refuses.

Each network takes a second to export, so the tests share a few teams.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import nn

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, MASAC, League, MixedTeams, export_team, make_vec_env, runtime
from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.spaces.layouts import leaves_of
from tests.deployment.actors import MIXED, NESTED, OFF, ON, PIXELS, game, shake, shaken, with_every_layer
from tests.games import Game, noise, team

SEEN = Box(-1, 1, (3,))
ONES = np.ones(3, np.float32)
CHARGERS = ["charger_0", "charger_1"]
FREE = dict.fromkeys(CHARGERS, np.ones(4, bool))
slow = pytest.mark.skipif("EXPORT_EVERY_LAYER" not in os.environ, reason="Slow. Set EXPORT_EVERY_LAYER=1 to run it.")


def exported(model, folders):
    return model, runtime.load(export_team(model, folders.mktemp("team")), seed=0)


@pytest.fixture(scope="module")
def depot(tmp_path_factory):
    """A side for each kind of head: Q-values under masks, a squashed Gaussian with an index, PPO's, and DDPG's."""
    spaces = team(*CHARGERS, observed=SEEN, action=Discrete(4, start=1))
    spaces |= team(("pump", 0), ("pump", 1), observed=SEEN, action=MIXED["push"])
    spaces |= team(7, observed=MultiDiscrete([2, 3], start=[1, 0]), action=Tuple([Box(-9, 9, ()), Discrete(3)]))
    spaces |= team("../valve", observed=SEEN, action=Dict(turns=Box(-5, 5, (2, 1), np.int32), on=MultiBinary(2)))

    def inform(game, agent):
        return {"action_mask": np.int8([1, 1, 0, 1])} if agent in CHARGERS else {}

    def small(**options):
        return {"policy_groups": "shared", "policy_kwargs": {"net_arch": [6], **options}}

    sides = {
        "charger_*": (IDQN, OFF | small() | {"exploration_final_eps": 0.4}),
        (("pump", 0), ("pump", 1)): (MASAC, OFF | small(agent_index=True, layer_norm=True)),
        7: (MAPPO, ON | small() | {"policy_groups": "independent"}),
        "../valve": (MADDPG, OFF | small(batch_norm=True)),
    }
    model = MixedTeams(sides, Game(spaces, observe=noise, inform=inform), seed=0).learn(12)
    for agent in ("charger_0", ("pump", 0), 7, "../valve"):
        shake(model.model_for(agent)[0])
    return exported(model, tmp_path_factory)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    spaces = team("agent_0", "agent_1", observed=Dict(**NESTED, view=PIXELS), action=MIXED)
    options = {"lstm_hidden_size": 4, "net_arch": []}
    model = MAPPO("MlpLstmPolicy", Game(spaces, observe=noise), policy_groups="shared", policy_kwargs=options, **ON)
    return exported(shaken(model), tmp_path_factory)


def sample(model, agents, batch=None, seed=0):
    observations = {}
    for number, agent in enumerate(agents):
        space = model.roster.locate(agent)[0].observation.space
        space.seed(100 * seed + number)
        samples = [space.sample() for _ in range(batch or 1)]
        observations[agent] = concatenate(space, samples, create_empty_array(space, batch)) if batch else samples[0]
    return observations


def assert_same(ours, theirs):
    """The same containers, order of keys, types and shapes, and values within 1e-5."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, strict=True)
    else:
        assert ours == theirs


def check_call(model, served, observation, **options):
    actions, _ = served.predict(observation, deterministic=True, **options)
    assert_same(actions, model.predict(observation, deterministic=True, **options)[0])
    return actions


def check_episodes(model, served, make_masks=lambda batch, seed: None):
    """Single and batched steps, in which agents come and go in any order, and some start anew."""
    agents = model.agents
    for batch in (None, 1, 5):
        ours = theirs = None
        starts = [None, None, None, {agents[0]: True}, None, np.arange(batch or 1) % 2 == 0, None]
        asked = [agents, agents[::-1], agents[:1], agents[-1:], agents, agents[-1:], agents]
        answers = []
        for seed, (some, start) in enumerate(zip(asked, starts, strict=True)):
            arguments = start, True, make_masks(batch, seed)
            actions, ours = served.predict(sample(model, some, batch, seed), ours, *arguments)
            expected, theirs = model.predict(sample(model, some, batch, seed), theirs, *arguments)
            answers.append((actions, expected))
        # Only now, so that a later call must not have overwritten an earlier answer.
        for actions, expected in answers:
            assert_same(actions, expected)


def random_masks(batch, seed):
    shape = (batch,) if batch else ()
    forbidden = np.random.default_rng(seed).integers(4, size=(2, *shape))
    return dict(zip(CHARGERS, ~np.eye(4, dtype=bool)[forbidden], strict=True))


def test_every_head_acts_as_predict_does(depot):
    check_episodes(*depot, random_masks)
    assert depot[1].agents == depot[0].agents
    assert depot[1].predict({}, "state") == ({}, "state")


def test_an_lstm_on_nested_spaces_acts_as_predict_does(recurrent):
    check_episodes(*recurrent)


def test_samples_have_predicts_distribution(depot):
    model, served = depot
    n_samples = 4000
    seen = {agent: np.repeat(one[None], n_samples, 0) for agent, one in sample(model, model.agents).items()}
    masks = dict.fromkeys(CHARGERS, np.tile([1, 0, 1, 1], (n_samples, 1)))
    ours, theirs = (actor.predict(seen, action_masks=masks)[0] for actor in (served, model))
    for agent in model.agents:
        for leaf in leaves_of(model.roster.agent_spaces[agent][1]):
            first, second = (leaf.find(actions[agent]).reshape(n_samples, -1) for actions in (ours, theirs))
            # Kolmogorov and Smirnov's distance. Chance exceeds this bound once in 10,000 times.
            points = np.sort(second, 0)[::40, None] + 1e-5
            assert np.abs((first <= points).mean(1) - (second <= points).mean(1)).max() < 0.05, (agent, leaf.path)
    assert set(ours["charger_0"]) == {1, 3, 4}


def test_a_league_on_entities_has_one_network_and_never_picks_a_hidden_entity(tmp_path):
    observed = Dict(own=SEEN, boxes=Box(-1, 1, (3, 2)), boxes_mask=MultiBinary(3))
    spec = [
        {"type": "dense", "input": "boxes", "output": "pick", "units": 1},
        {"type": "dense", "input": "own", "units": 2},
    ]
    env = Game(team("player_0", "player_1", observed=observed, action=Dict(pick=Discrete(3))), observe=noise)
    options = {"policy": "EntityPolicy", "policy_kwargs": {"network_spec": spec, "net_arch": []}}
    model = League(IPPO, env, share_sides=True, **options, **ON)
    shake(model.model_for("player_0")[0])
    served = runtime.load(export_team(model, tmp_path))
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["actor_0.onnx"]
    check_episodes(model, served)
    seen = sample(model, model.agents, 50)
    check_call(model, served, seen, action_masks={"player_0": np.tile([1, 0, 1], (50, 1))})
    seen["player_1"]["boxes_mask"][:] = [0, 1, 0]
    assert set(served.predict(seen)[0]["player_1"]["pick"]) == {1}


def test_a_shared_actor_serves_further_agents_of_its_role(depot):
    model, served = depot
    seen = sample(model, ["charger_0"], 60)["charger_0"] * 3
    expected, _ = model.predict({"charger_0": seen}, deterministic=True, action_masks={"charger_0": np.ones((60, 4))})
    fleet = {f"charger_{number}": row for number, row in enumerate(seen)}
    actions, _ = served.predict(fleet, deterministic=True, action_masks=dict.fromkeys(fleet, np.ones(4)))
    assert list(actions.values()) == expected["charger_0"].tolist()
    assert len(set(actions.values())) > 1
    assert served.predict({"../valve_2": ONES})[0].keys() == {"../valve_2"}
    for agent, message in (
        ("charger_59", "'charger_59' was trained with action masks"),
        (("pump", 2), "told each agent's index"),
        (8, "do not share one actor"),
        ("crane_0", "Unknown agent 'crane_0'. Pass a dict with some of 'charger_0'"),
    ):
        with pytest.raises(ValueError, match=message):
            served.predict({agent: ONES})


def test_a_further_agent_has_a_state_of_its_own(recurrent):
    model, served = recurrent
    ours = theirs = None
    for seed in range(3):
        first, second = sample(model, model.agents, seed=seed).values()
        before = ours and {agent: own.copy() for agent, own in ours.items()}
        actions, after = served.predict({"agent_0": first, "agent_9": second}, ours, deterministic=True)
        expected, theirs = model.predict({"agent_0": first, "agent_1": second}, theirs, deterministic=True)
        assert_same(list(actions.values()), list(expected.values()))
        assert_same(ours, before)
        ours = after


def test_agents_that_are_known_by_position(recurrent):
    model, served = recurrent
    seen = list(sample(model, model.agents).values())
    for kind in (tuple, list):
        check_call(model, served, kind(seen), episode_start=True)
    # An agent that has ended may have an empty mask.
    masks = [np.zeros(8), np.int8([0, 0, 1, 0, 1, 0, 0, 1])]
    for form in (masks, np.concatenate(masks)):
        check_call(model, served, seen, episode_start=True, action_masks=form)


def test_a_larger_fleet_that_is_known_by_position(tmp_path_factory):
    spaces = team("agent_0", "agent_1", "agent_2", observed=SEEN, action=Discrete(2))
    model, served = exported(IPPO("MlpPolicy", Game(spaces), policy_groups="shared"), tmp_path_factory)
    seen = [ONES * share for share in (-1, -0.5, 0, 0.5, 1)]
    check_call(model, served, seen)
    assert served.predict(seen, action_masks=[1, 0] * 4 + [0, 1])[0] == [0, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="pass the first"):
        served.predict(Game(spaces).reset())


@pytest.mark.parametrize(
    "mask",
    [
        {"say": [0, 0, 1, 0]},
        {"flags": np.int8([1, 2]), "say": None},
        ([0, 1, 0, 0], [1, 0], [0, 1]),
    ],
)
def test_the_forms_of_a_mask(recurrent, mask):
    seen = sample(recurrent[0], ["agent_1"])
    check_call(*recurrent, seen, episode_start=True, action_masks={"agent_1": mask})


@pytest.mark.parametrize("action", [1, 2, 3, 4])
def test_masks_within_an_observation_under_any_name(depot, action):
    flags = np.arange(1, 5) == action
    for beside in (
        {"action_mask": flags},
        {"action_mask": flags, "legal_moves": [9]},
        {"avail_actions": flags.tolist(), "illegal_actions": [], "valid_moves": 3},
        {"legal_moves": [action, -1]},
        {"legalActions": {action: None}},
        {"agent_id": "charger_0", "mask": flags},
    ):
        assert check_call(*depot, {"charger_0": {"obs": ONES, **beside}}) == {"charger_0": action}
    check_call(*depot, {"charger_0": {"obs": ONES[None], "legal_moves": [[action, -1]]}})


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("observation", "masks", "message"),
    [
        ({"charger_0": ONES, "charger_1": ONES * np.nan}, FREE, "observation of agent 'charger_1' holds NaN"),
        ({"../valve": [0, np.inf, 0]}, None, "holds NaN, infinity"),
        ({"../valve": [0, 1e300, 0]}, None, "too large for float32"),
        ({"../valve": np.ones(4)}, None, r"has shape \(4,\) where its space declares \(3,\)"),
        ({"../valve": 1.0}, None, "has shape"),
        ({"../valve": np.ones((2, 3)), ("pump", 0): ONES}, None, r"\('pump', 0\) has shape"),
        ({"../valve": "hot"}, None, "holds str"),
        ({"../valve": None}, None, "holds NoneType"),
        ({7: [0, 0]}, None, "observation of agent 7 holds"),
        ({7: [1.5, 0]}, None, "observation of agent 7 holds"),
        ({7: [np.nan, 0]}, None, "observation of agent 7 holds"),
        (ONES, None, "must be a dict"),
        (({7: [1, 0]}, {}), None, "pass the first"),
        ({7: [1, 0]}, {"crane": [1]}, "Unknown agent 'crane'"),
        ({"charger_0": ONES}, None, "trained with action masks"),
        ({"charger_0": ONES}, {"charger_0": np.zeros(4)}, "forbids every action"),
        ({"charger_0": {"obs": ONES, "action_mask": [1, 0, 0, 0]}}, {"charger_0": [0, 1, 1, 1]}, "forbids every"),
        ({"charger_0": ONES}, {"charger_0": np.ones(3)}, "must hold 4 flags"),
        ({"charger_0": ONES}, {"charger_0": [1, np.nan, 0, 0]}, "must hold only 1"),
        ({"charger_0": {"obs": ONES, "illegal_actions": [0, 1, 0, 0]}}, None, "may mean either thing"),
    ],
)
def test_it_refuses_what_predict_refuses(depot, observation, masks, message):
    for actor in depot:
        with pytest.raises(ValueError, match=message):
            actor.predict(observation, action_masks=masks)


def test_a_wrong_state_or_image_is_refused_and_a_dropped_state_is_noticed(recurrent):
    model, served = recurrent
    seen = sample(model, ["agent_0"])
    _, state = served.predict(seen, episode_start=True)
    for arguments, message in (
        ((sample(model, ["agent_0"], 2), state), "for as many observations"),
        ((seen, model.predict(seen, episode_start=True)[1]), "state must be None"),
        ((seen, {"agent_0": state["agent_0"] * np.nan}), "state of agent 'agent_0' holds NaN"),
        ((seen, state, [True, False]), "2 flags, for 1 envs"),
        ((seen, state, {"crane": True}), "Unknown agent"),
        (({"agent_0": seen["agent_0"] | {"view": np.full(PIXELS.shape, 0.5)}}, state), r"\['view'\].* from 0 to 255"),
        (({"agent_0": {"view": seen["agent_0"]["view"]}}, state), "has no entry"),
        ((model.get_env().reset(),), "VecEnv"),
    ):
        with pytest.raises(ValueError, match=message):
            served.predict(*arguments)
    for _ in range(9):
        served.predict(seen)
    with pytest.warns(UserWarning, match="forgets every step"):
        served.predict(seen)


def test_a_gymnasium_env_takes_bare_values_and_an_overflow_is_no_action(tmp_path):
    model = IDQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [], "normalize_observations": False})
    for parameter in model.policy.actor.parameters():
        parameter.data *= 1000
    served = runtime.load(export_team(model, tmp_path))
    seen = np.random.default_rng(0).normal(size=(5, 4))
    for form in (seen, seen[0], seen[0].tolist(), {"agent_0": seen}):
        check_call(model, served, form)
    for mask in ([1, 0], [0, 1]):
        check_call(model, served, seen[0], action_masks=mask)
    with pytest.raises(ValueError, match="gave NaN or infinity"):
        served.predict(np.full(4, 3e38))


def test_threads_can_share_a_team(depot):
    model, served = depot
    calls = [sample(model, [("pump", 0), ("pump", 1)], 200, seed) for seed in range(4)] * 25
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda seen: served.predict(seen, deterministic=True)[0], calls))
    for seen, actions in zip(calls, answers, strict=True):
        assert_same(actions, served.predict(seen, deterministic=True)[0])


@slow
@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_every_algorithm(algorithm, make_model, tmp_path_factory):
    action = MultiDiscrete([2, 3]) if issubclass(algorithm, IDQN) else MIXED
    env = make_vec_env(lambda: game(SEEN, action))
    model = make_model(env, policy_groups={"pair": ["a", "c"]}, policy_kwargs={"agent_index": True})
    check_episodes(*exported(shaken(model), tmp_path_factory))


@slow
@pytest.mark.parametrize(
    ("policy", "observed", "options"),
    [
        ("MlpPolicy", SEEN, {"net_arch": []}),
        ("MlpPolicy", SEEN, {"actor_class": nn.Linear}),
        ("MlpPolicy", Dict(own=SEEN, action_mask=Box(1, 1, (8,), np.int8)), {"state_dependent_std": True}),
        ("MlpLstmPolicy", Discrete(5), {}),
        ("CnnPolicy", Box(0, 255, (3, 40, 40), np.uint8), {}),
        ("MultiInputPolicy", Dict(own=SEEN, view=Box(0, 255, (40, 40), np.uint8)), {}),
    ],
)
def test_every_policy_with_an_index(policy, observed, options, tmp_path_factory):
    options = {"agent_index": True, **options}
    model = MAPPO(policy, game(observed, MIXED), policy_groups="shared", policy_kwargs=options, **ON)
    check_episodes(*exported(shaken(model), tmp_path_factory))


@slow
def test_every_layer_of_a_spec(tmp_path_factory):
    check_episodes(*exported(with_every_layer(), tmp_path_factory))
