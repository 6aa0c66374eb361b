"""Sequence and Graph observations: their padding, their layers, and other sizes than those of training."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, MultiDiscrete, Sequence, Tuple
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pettingzoo.utils import parallel_to_aec
from torch.fx.experimental.proxy_tensor import make_fx

from examples.roadworks import Roadworks, most_valuable
from sb3_marl import (
    IDQN,
    MADDPG,
    MAPPO,
    QMIX,
    ImplicitQLearning,
    check_env,
    evaluate_agents,
    evaluate_offline,
    export_team,
    make_vec_env,
    runtime,
)
from sb3_marl.callbacks import EvalCallback
from sb3_marl.imitation import Demonstrations, GAILRewardWrapper, behavior_cloning, record_demonstrations
from tests.deployment.actors import shake
from tests.families import each_of
from tests.games import UNIT, Game, team
from tests.helpers import act, finite, same_weights, values_of, weights

PAIR = Box(-9.0, 9.0, (2,))
ROADS = Graph(PAIR, UNIT)
JOB = Dict(place=PAIR, kind=Discrete(2))
#: Each kind of set, with each kind of item.
EVERYTHING = Dict(
    own=PAIR,
    roads=ROADS,
    ties=Tuple([Graph(Discrete(3, start=1), Discrete(2)), Graph(Box(1, 2, ()), None)]),
    jobs=Sequence(JOB),
    codes=Sequence(Box(0, 255, (3,), np.uint8), stack=True),
    bits=Sequence(Tuple([MultiBinary(2), Discrete(2)]), stack=True),
)
SIZES = {"max_nodes": 6, "max_edges": 12, "max_length": 4}
PICKS = Dict(go_roads=Discrete(6), take_jobs=Discrete(5, start=-1))
SMALL = {"embedding_size": 8, "graph_layers": 2}


def rows(space, count, rng):
    stacked = gymnasium.vector.utils.batch_space(space, max(count, 1))
    stacked.seed(int(rng.integers(2**31)))
    sample = stacked.sample()
    return tuple(part[:count] for part in sample) if isinstance(sample, tuple) else sample[:count]


def graph(space, n_nodes, n_edges, rng):
    if not (n_nodes and n_edges):
        return GraphInstance(rows(space.node_space, n_nodes, rng), None, None)
    edges = None if space.edge_space is None else rows(space.edge_space, n_edges, rng)
    return GraphInstance(rows(space.node_space, n_nodes, rng), edges, rng.integers(n_nodes, size=(n_edges, 2)))


def sample(space, rng):
    """A value within ``SIZES``, which is often empty."""
    if isinstance(space, Dict):
        return {key: sample(part, rng) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng) for part in space.spaces)
    if isinstance(space, Graph):
        return graph(space, rng.integers(7), rng.choice([0, 3, 12]), rng)
    if isinstance(space, Sequence) and space.stack:
        return rows(space.feature_space, rng.integers(5), rng)
    if isinstance(space, Sequence):
        return tuple(sample(space.feature_space, rng) for _ in range(rng.integers(5)))
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def game(space=EVERYTHING, action=PICKS, sizes=SIZES, observation=None):
    def observe(game, agent):
        return sample(space, game.rng) if observation is None else observation

    env = Game(team("a", "b", observed=space, action=action), length=3, observe=observe)
    env.metadata = {"name": "sets", **sizes}
    return env


def shaken(env, policy="EntityPolicy", **options):
    model = MAPPO(policy, env, n_steps=6, n_epochs=1, policy_groups="shared", policy_kwargs=SMALL | options, seed=0)
    shake(model.learn(6))
    return model


@pytest.fixture(scope="module")
def model():
    return shaken(game())


@pytest.fixture(scope="module")
def crews():
    return shaken(Roadworks())


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = tuple(found[key] for key in wanted), tuple(wanted.values())
    if isinstance(wanted, tuple):
        assert type(found) is type(wanted)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, wanted)


# Training.


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [(MADDPG, "EntityPolicy"), (QMIX, "EntityLstmPolicy"), (MAPPO, "EntityLstmPolicy")],
)
def test_each_family_trains_and_survives_a_checkpoint(make_model, algorithm, policy, tmp_path):
    env = game()
    model = make_model(env, policy, SMALL, replay={"learning_starts": 9, "gradient_steps": 1}, batch_size=4)
    before = weights(model)
    model.learn(12)
    assert finite(model)
    # The first layer's weights for the edges' features have learned.
    name = next(name for name in before if name.startswith("actor.") and "from_edges.weight" in name)
    assert not th.equal(before[name], weights(model)[name])
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", game())
    assert same_weights(loaded, model)
    observations = env.reset(seed=1)[0]
    np.testing.assert_equal(act(loaded, observations), act(model, observations))


class OneAgent(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return sample(self.observation_space, self.np_random), {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


@pytest.mark.parametrize(
    "space", [ROADS, Sequence(PAIR), Sequence(Discrete(3), stack=True), Dict(roads=ROADS)], ids=repr
)
def test_a_gymnasium_env_needs_no_sizes(space):
    model = shaken(OneAgent(space))
    rng = np.random.default_rng(0)
    observations = [sample(space, rng) for _ in range(8)]
    batch = {"roads": [each["roads"] for each in observations]} if isinstance(space, Dict) else observations
    # Alone, an observation has its padding skipped, which the batch's larger ones prevent.
    alone = [model.action_probabilities(each) for each in observations]
    assert np.ptp(alone, axis=0).min() > 1e-3
    np.testing.assert_allclose(model.action_probabilities(batch), alone, atol=1e-5)
    assert check_env(OneAgent(space), verbose=False).errors == []


def test_the_default_replay_buffer_has_room_for_the_default_sizes():
    env = game(ROADS, UNIT, {})
    assert 100_000 < MADDPG("EntityPolicy", env).buffer_size < 120_000  # 36 kB a step.
    assert MADDPG("EntityPolicy", env, buffer_size=130_000).buffer_size == 130_000
    assert MADDPG("EntityPolicy", Game()).buffer_size == 1_000_000


def test_turns_keep_the_stated_sizes():
    """Only the metadata makes room for this graph, and a waiting agent is observed too."""
    large = graph(ROADS, 70, 9, np.random.default_rng(0))
    env = parallel_to_aec(game(ROADS, UNIT, {"max_nodes": 70}, large))
    env.metadata = env.metadata | {"is_parallelizable": False}
    venv = make_vec_env(env)
    first, second = venv.reset()["block0.vector"][0]
    assert first.any()
    np.testing.assert_array_equal(first, second)


def test_workers_give_the_same_steps():
    scores = []
    for n_workers in (0, 1):
        venv = make_vec_env(Roadworks, 2, n_workers=n_workers)
        scores.append(evaluate_agents(most_valuable, venv, 4, seed=0).mean)
        venv.close()
    assert scores[0] == scores[1] > 0


def test_statistics_count_neither_padding_nor_links():
    nodes = np.float32([[1, 5], [3, 5], [8, 2]])
    roads = GraphInstance(nodes, np.float32([[0.2], [0.6]]), np.array([[0, 2], [2, 1]]))
    moments = shaken(game(ROADS, UNIT, observation=roads)).policy.normalizer.moments[0]
    moments.refresh()
    # The first feature stands for all that is left alone.
    np.testing.assert_allclose(moments.shift[0, :, 0], [0, 4, 4, 0.4], rtol=1e-5)
    np.testing.assert_allclose(1 / moments.scale[0, :, 0], [1, *nodes.std(0), 0.2], rtol=1e-4)


# The layers.


@settings(max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**31), n_nodes=st.integers(1, 6), n_edges=st.integers(1, 12))
def test_the_order_of_nodes_edges_and_items_changes_nothing(model, seed, n_nodes, n_edges):
    rng = np.random.default_rng(seed)
    roads = graph(ROADS, n_nodes, n_edges, rng)
    seen = sample(EVERYTHING, rng) | {"roads": roads}
    nodes, edges, jobs = map(rng.permutation, (n_nodes, n_edges, len(seen["jobs"])))
    shuffled = seen | {
        "roads": GraphInstance(roads.nodes[nodes], roads.edges[edges], nodes.argsort()[roads.edge_links[edges]]),
        "jobs": tuple(seen["jobs"][job] for job in jobs),
    }
    # Beside the largest graph, these two are run with their padding.
    other = {"b": seen | {"roads": graph(ROADS, 6, 12, rng)}}
    go, take = np.split(model.action_probabilities({"a": seen} | other)["a"], [6])
    wanted = np.concatenate([go[nodes], np.zeros(6 - n_nodes), take[[0, *(jobs + 1)]], np.zeros(4 - len(jobs))])
    np.testing.assert_allclose(model.action_probabilities({"a": shuffled} | other)["a"], wanted, atol=1e-5)
    values = [values_of(model, {"a": own} | other)["a"] for own in (seen, shuffled)]
    np.testing.assert_allclose(*values, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pool", ["sum", "mean", "max"])
def test_message_passing_follows_its_formula(pool):
    """Each agent has weights of its own, and indices above 5 would suffer from the normaliser's clipping."""
    spec = [
        {"type": "message_passing", "input": ["roads", "roads/edges"], "output": "roads", "pool": pool},
        {"type": "dense", "input": "roads", "output": "go_roads", "units": 1},
        {"type": "entity_pooling", "input": "roads"},
    ]
    env = game(Dict(roads=ROADS), Dict(go_roads=Discrete(12)), {})
    model = MAPPO("EntityPolicy", env, policy_kwargs={"network_spec": spec}, seed=0)
    shake(model)
    rng = np.random.default_rng(0)
    graphs = [graph(Graph(Box(-1, 1, (2,)), UNIT), n_nodes, 2 * n_nodes, rng) for n_nodes in (9, 4)]
    found = model.action_probabilities({"a": {"roads": graphs[::-1]}, "b": {"roads": graphs}})["b"]

    def linear(name, inputs):
        weight, bias = (
            weights(model)[f"actor.stacks.0.encoder.layers.{name}.{part}"][1] for part in ("weight", "bias")
        )
        return weight.numpy() @ inputs + bias.numpy()[:, 0]

    for (nodes, edges, links), probabilities in zip(graphs, found, strict=True):
        received = [[] for _ in nodes]
        for (source, target), edge in zip(links, edges, strict=True):
            received[target].append((linear("0.from_nodes", nodes[source]) + linear("0.from_edges", edge))[:2])
            received[source].append((linear("0.from_nodes", nodes[target]) + linear("0.from_edges", edge))[2:])
        logits = []
        for node, messages in zip(nodes, received, strict=True):
            pooled = getattr(np, pool)(np.maximum(messages or [[0, 0]], 0), axis=0)
            logits += [*linear("1.linear", node + np.maximum(linear("0.linear", np.r_[node, pooled]), 0))]
        np.testing.assert_allclose(probabilities[: len(nodes)], np.exp(logits) / np.exp(logits).sum(), atol=1e-5)


def test_a_traced_pass_skips_no_padding():
    """``compile=True`` traces an update once, and runs that on batches with larger graphs."""
    model = shaken(game(ROADS, UNIT), graph_layers=1)

    def outputs(vectors):
        return model.policy.actor(small._replace(vectors=[vectors]))[0]

    rng = np.random.default_rng(0)
    seen = [{"a": graph(ROADS, size, size, rng)} for size in (2, 6)]
    small, large = (model.policy.tensors(model.roster.pack(each)[0]) for each in seen)
    with th.no_grad():
        traced = make_fx(outputs)(*small.vectors)
        th.testing.assert_close(traced(*large.vectors), outputs(*large.vectors), atol=1e-4, rtol=1e-4)


def test_a_spec_may_join_a_sequence_with_a_box_of_as_many_rows():
    spec = [{"type": "concat", "input": ["jobs", "grid"]}, {"type": "flatten_outer"}]
    space = Dict(jobs=Sequence(PAIR), grid=Box(0, 1, (4, 2)))
    assert finite(shaken(game(space, UNIT), network_spec=spec))
    wrong = [{"type": "message_passing", "input": ["jobs", "grid"]}]
    with pytest.raises(ValueError, match="Layer 0 .*the nodes and then the edges of one Graph"):
        shaken(game(space, UNIT), network_spec=wrong)


class BusiestJunction(gymnasium.Env):
    """Pick the junction of a ring road to which the most traffic flows. Only the edges tell the nodes apart."""

    observation_space = Dict(roads=Graph(Discrete(1), Box(0, 1, (1,))))

    def __init__(self, most_junctions=4):
        self.action_space = Dict(pick_roads=Discrete(most_junctions))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(3, self.action_space["pick_roads"].n + 1)
        self.traffic = np.eye(n, dtype=np.float32)[self.np_random.integers(n), :, None]
        links = np.column_stack([np.roll(np.arange(n), 1), np.arange(n)])
        self.observation = {"roads": GraphInstance(np.zeros(n, int), self.traffic, links)}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(self.traffic[action["pick_roads"], 0]), True, False, {}


@pytest.mark.filterwarnings("ignore:The model is built anew")
def test_a_critic_learns_the_value_of_a_node_from_its_edges_and_keeps_it_for_larger_graphs(tmp_path):
    options = {"embedding_size": 8, "graph_layers": 1}
    settings = {"learning_starts": 100, "batch_size": 32, "buffer_size": 400, "train_freq": 1, "gradient_steps": 1}
    model = MADDPG("EntityPolicy", BusiestJunction(), learning_rate=5e-3, policy_kwargs=options, seed=0, **settings)
    model.learn(350).save(tmp_path / "model")
    assert evaluate_agents(model, BusiestJunction(), 20, seed=0).mean == 1
    env = BusiestJunction()
    observation = env.reset(seed=1)[0]
    for critic in (model, MADDPG.load(tmp_path / "model", BusiestJunction(9))):
        values = [critic.q_values(observation, {"pick_roads": node}) for node in range(len(env.traffic))]
        np.testing.assert_allclose(np.ravel(values), env.traffic[:, 0], atol=0.2)


@pytest.mark.parametrize(
    ("policy", "options"),
    [("EntityPolicy", {}), ("EntityLstmPolicy", {"pooled_critic": True, "net_arch": {"pi": [], "qf": [8, 8]}})],
)
def test_the_order_changes_no_action_value(policy, options):
    settings = {"learning_starts": 9, "batch_size": 4, "buffer_size": 20, "policy_groups": "shared"}
    model = MADDPG(policy, game(), policy_kwargs=SMALL | options, seed=0, **settings).learn(12)
    shake(model)
    rng = np.random.default_rng(0)
    roads = graph(ROADS, 5, 9, rng)
    seen = sample(EVERYTHING, rng) | {"roads": roads, "jobs": tuple(sample(JOB, rng) for _ in range(3))}
    mirrored = seen | {
        "roads": GraphInstance(roads.nodes[::-1], roads.edges, 4 - roads.edge_links),
        "jobs": seen["jobs"][::-1],
    }

    def value(observation, node, job):
        actions = {"a": {"go_roads": node, "take_jobs": job}, "b": {"go_roads": 1, "take_jobs": -1}}
        values = model.q_values({"a": observation, "b": seen}, actions)
        return float((values[0] if model.policy.has_lstms else values)["b"])

    assert value(mirrored, 4, 2) == pytest.approx(value(seen, 0, 0), rel=1e-4)
    assert len({round(value(seen, *picks), 4) for picks in [(0, 0), (4, 0), (0, 2), (0, -1)]}) == 4


def test_random_play_picks_no_padding():
    assert check_env(BusiestJunction(9), verbose=False).errors == []
    rng = np.random.default_rng(0)
    seen = {"roads": graph(ROADS, 2, 0, rng), "jobs": (sample(JOB, rng),)}
    env = game(Dict(roads=ROADS, jobs=Sequence(JOB)), observation=seen)
    evaluate_agents("random", env, 20)
    assert {(own["go_roads"], own["take_jobs"]) for own in env.actions_of("b")} == {(0, -1), (0, 0), (1, -1), (1, 0)}


@pytest.mark.parametrize("jobs", [Sequence(UNIT, stack=True), Box(-1, 1, (3, 1))], ids=repr)
def test_an_action_picks_from_the_set_with_the_longest_name(jobs, tmp_path):
    seen = {"due_jobs": np.float32([[0.1], [0.5], [0.9]]), "jobs": np.zeros((3, 1), np.float32)}
    shaken(game(Dict(due_jobs=jobs, jobs=jobs), Dict(pick_due_jobs=Discrete(3)), {}, seen)).save(tmp_path / "model")
    model = MAPPO.load(tmp_path / "model")
    forwards = model.action_probabilities({"a": seen})["a"]
    backwards = model.action_probabilities({"a": seen | {"due_jobs": seen["due_jobs"][::-1]}})["a"]
    assert np.ptp(forwards) > 1e-3
    np.testing.assert_allclose(backwards, forwards[::-1], atol=1e-5)


@pytest.mark.parametrize(
    ("action", "sizes", "warning"),
    [
        (Discrete(6), SIZES, "make it Dict({'pick_roads': Discrete(6)})"),
        (Dict(go_roads=MultiDiscrete([6])), SIZES, "does not pick from it"),
        (Discrete(3), {"max_nodes": {"raods": 6}}, "names no Sequence or Graph 'raods'"),
    ],
)
def test_check_env_finds_a_name_that_has_no_effect(action, sizes, warning):
    (found,) = check_env(game(Dict(roads=ROADS), action, sizes), verbose=False).warnings
    assert warning in found


def test_a_list_of_sequences_with_one_item_each_is_a_batch(tmp_path):
    spec = [{"type": "entity_pooling", "input": "observation"}]
    model = shaken(OneAgent(Sequence(Discrete(4))), network_spec=spec)
    for team_of_one in (model, runtime.load(export_team(model, tmp_path / "team"))):
        assert np.shape(team_of_one.predict([(1,), (2,), (3,)])[0]) == (3,)
        assert np.shape(team_of_one.predict((1, 2, 3))[0]) == ()


# Other sizes.


def test_a_mask_must_have_a_flag_for_each_node():
    model = shaken(game(Dict(roads=ROADS), Dict(go_roads=Discrete(6), mode=Discrete(3))))

    def probabilities(n_nodes, mask):
        observation = {"roads": graph(ROADS, n_nodes, 0, np.random.default_rng(0))}
        return model.action_probabilities({"a": observation}, action_masks={"a": mask})["a"]

    assert probabilities(9, (np.eye(9)[7], np.eye(3)[1])).nonzero()[0].tolist() == [7, 10]
    with pytest.raises(ValueError, match="mask of agent 'a' has flags for 6 picks from 'roads', which holds 12"):
        probabilities(12, np.ones(9))
    with pytest.raises(ValueError, match="must hold 9 flags"):
        probabilities(2, np.ones(6))


def test_a_team_plays_larger_and_smaller_graphs_through_the_ordinary_calls(crews, tmp_path):
    crews.save(tmp_path / "crews")
    for n_jobs in (40, 5):
        env = Roadworks((n_jobs, n_jobs))
        observations, infos = env.reset(seed=3)
        masks = {agent: info["action_mask"] for agent, info in infos.items()}
        fitted = MAPPO.load(tmp_path / "crews", env)
        np.testing.assert_equal(
            crews.action_probabilities(observations, action_masks=masks),
            fitted.action_probabilities(observations, action_masks=masks),
        )
        total = 0.0
        while env.agents:
            masks = {agent: info["action_mask"] for agent, info in infos.items()}
            observations, rewards, _, _, infos = env.step(act(crews, observations, action_masks=masks))
            total += rewards["crew_0"]
        assert evaluate_agents(crews, env, 1, seed=3).mean == pytest.approx(total)


def test_a_larger_graph_gets_the_latest_weights():
    model = shaken(game(Dict(roads=ROADS), Dict(go_roads=Discrete(6))))
    observations = {"a": {"roads": graph(ROADS, 20, 90, np.random.default_rng(0))}}
    before = model.action_probabilities(observations)["a"]
    assert before[:20].all()
    assert not before[20:].any()
    model.learn(6)
    assert not np.allclose(model.action_probabilities(observations)["a"], before)


def test_eval_callback_scores_on_larger_graphs():
    callback = EvalCallback(partial(Roadworks, (20, 20)), n_eval_episodes=1, eval_freq=6, verbose=0)
    MAPPO("EntityPolicy", Roadworks(), n_steps=6, n_epochs=1, policy_kwargs=SMALL).learn(6, callback)
    assert callback.last_mean_reward > 0


# Raw values.


def test_a_function_gets_the_envs_own_values():
    env = game()
    seen = []

    def policy(observations):
        seen.append(observations)
        return dict.fromkeys(observations, {"go_roads": 0, "take_jobs": 0})

    evaluate_agents(policy, env, 4, seed=0)
    for episode in range(4):
        assert_same(seen[3 * episode], env.reset(seed=episode)[0])


def test_demonstrations_may_be_raw_or_recorded(make_model, tmp_path):
    env = Roadworks()
    episodes = []
    for seed in range(3):
        observations, _ = env.reset(seed=seed)
        episodes.append({agent: ([], []) for agent in env.agents})
        while env.agents:
            actions = most_valuable(observations)
            for agent, (seen, done) in episodes[-1].items():
                seen.append(observations[agent])
                done.append(actions[agent])
            observations = env.step(actions)[0]
    with pytest.raises(ValueError, match="For a Sequence or a Graph, pass its space"):
        Demonstrations(episodes)
    Demonstrations(episodes, observation_space=env.observation_space("crew_0")).save(tmp_path / "raw")
    recorded = record_demonstrations(most_valuable, env, 3, seed=0)
    unmasked = Demonstrations([{agent: tuple(own) for agent, own in each.items()} for each in recorded.episodes])

    clones = []
    for logs in (tmp_path / "raw", unmasked):
        clones.append(MAPPO("EntityPolicy", env, policy_kwargs=SMALL, seed=0))
        before = weights(clones[-1])
        behavior_cloning(clones[-1], logs, gradient_steps=2)
    assert same_weights(*clones)
    assert not same_weights(before, clones[-1])
    assert finite(ImplicitQLearning("EntityPolicy", recorded, batch_size=4, policy_kwargs=SMALL).learn_offline(2))
    for refused in (recorded.to_table, partial(evaluate_offline, clones[0], recorded)):
        with pytest.raises(ValueError, match="observes a Sequence or a Graph"):
            refused()
    with pytest.raises(ValueError, match=r"GAIL's discriminators cannot read.*behavior_cloning"):
        GAILRewardWrapper(env, recorded)


def test_an_exported_team_takes_raw_values(tmp_path):
    space = Dict({key: EVERYTHING[key] for key in ("roads", "jobs")}, kinds=Sequence(Discrete(2, start=1), stack=True))
    # Each layer takes a while to export, so there are few.
    spec = [
        {"type": "message_passing", "input": ["roads", "roads/edges"], "output": "roads"},
        {"type": "dense", "input": "roads", "output": "go_roads", "units": 1},
        {"type": "dense", "input": "jobs", "output": "take_jobs", "units": 1},
        {"type": "entity_pooling", "input": "kinds"},
    ]
    model = shaken(game(space), network_spec=spec)
    exported = runtime.load(export_team(model, tmp_path / "team"))
    rng = np.random.default_rng(0)
    samples = [sample(space, rng) for _ in range(12)]
    for observation in (*samples, {key: [each[key] for each in samples] for key in space}):
        np.testing.assert_equal(act(exported, {"a": observation}), act(model, {"a": observation}))
    with pytest.raises(ValueError, match=r"has 7 rows.*max_nodes=6"):
        exported.predict({"a": samples[0] | {"roads": graph(ROADS, 7, 0, rng)}})
    with pytest.raises(ValueError, match="not pairs of indices of its 2 nodes"):
        exported.predict({"a": samples[0] | {"roads": GraphInstance(TWO, ONE_EDGE, [[0, 2]])}})


# What is refused.

TWO = np.zeros((2, 2))
ONE_EDGE = np.zeros((1, 1))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (ROADS, GraphInstance(np.zeros((7, 2)), None, None), "has 7 nodes, and max_nodes is 6.*metadata"),
        (ROADS, GraphInstance(TWO, np.zeros((13, 1)), np.zeros((13, 2), int)), "has 13 edges, and max_edges is 12"),
        (Dict(s=Sequence(UNIT)), {"s": (np.zeros(1),) * 5}, r"has 5 items at \['s'\], and max_length is 4"),
        (ROADS, GraphInstance(TWO, ONE_EDGE, [[0, 2]]), r"has the link \[0, 2\], but 2 nodes"),
        (ROADS, GraphInstance(TWO, ONE_EDGE, [[-1, 0]]), r"has the link \[-1, 0\]"),
        (ROADS, GraphInstance(TWO, ONE_EDGE, [[0.5, 0]]), r"has the link \[0.5, 0.0\]"),
        (ROADS, GraphInstance(TWO, ONE_EDGE, [[0], [1]]), r"has edge_links of shape \(2, 1\)"),
        (ROADS, GraphInstance(TWO, None, [[0, 1]]), "has 0 edges and 1 edge_links"),
        (Graph(PAIR, None), GraphInstance(TWO, ONE_EDGE, [[0, 1]]), "has edge features, but its edge_space is None"),
        (ROADS, GraphInstance(np.zeros((2, 3)), None, None), r"has nodes of shape \(3,\) where its space declares"),
        (ROADS, GraphInstance(TWO + np.nan, None, None), "holds NaN"),
        (ROADS, TWO, "holds ndarray where its space declares a Graph"),
        (ROADS, GraphInstance(None, None, None), "has nodes that are not rows of numbers"),
        (Sequence(Discrete(2)), (0, 2), r"holds 2 among its items, which is outside Discrete\(2\)"),
        (ROADS, GraphInstance(TWO, ONE_EDGE, [[0, 1], [0]]), "edge_links of unequal lengths"),
    ],
)
def test_a_bad_value_is_refused(space, observation, message):
    errors = check_env(game(space, UNIT, observation=observation), verbose=False).errors
    assert "The observation of agent 'a' at step 0" in errors[0]
    with pytest.raises(ValueError, match=message):
        evaluate_agents("random", game(space, UNIT, observation=observation))


@each_of(IDQN)
@pytest.mark.parametrize(
    ("space", "sizes", "message"),
    [
        (Dict(roads=ROADS), {"max_nodes": 9}, "max_nodes=9 for 'roads', but the action 'go_roads' picks from that"),
        (Dict(roads=ROADS), {"max_edges": {"roads": 0}}, "has 0 as its max_edges"),
        (Dict(roads=ROADS), {"max_nodes": 5}, r"Make it Discrete\(5\), or Discrete\(6, start=-1\)"),
        (Dict(jobs=Sequence(UNIT)), {"max_length": 5}, r"picks from that with Discrete\(5, start=-1\)"),
        (Dict(jobs=Sequence(UNIT), jobs_mask=MultiBinary(4)), {}, "'jobs_mask', but 'jobs' is a Sequence"),
        (Sequence(Sequence(UNIT)), {}, "has items that hold Sequence"),
    ],
)
def test_a_bad_space_is_refused(make_model, space, sizes, message):
    with pytest.raises(ValueError, match=message):
        make_model(game(space, sizes=sizes), "EntityPolicy")
