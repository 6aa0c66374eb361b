"""The entity policy: what it ignores, what it picks, and how it is specified."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch.nn import functional

from sb3_marl import IDQN, MADDPG, MAPPO, MASAC, load, make_vec_env
from sb3_marl.networks.entities.attention import attention
from sb3_marl.networks.entities.layers import CircularConvolution, Context, EntityPooling, Lstm, ResidualSelfAttention
from sb3_marl.networks.entities.nodes import Node, entities
from sb3_marl.spaces.tensors import RnnSequence
from tests.games import UNIT, Game, noise, team
from tests.helpers import act, finite, same_weights, weights
from tests.helpers.networks import encoder_of, first_layer, make_constant
from tests.samples import EVERY_LAYER, SCENE


def make(algorithm=MAPPO, action=UNIT, policy="EntityPolicy", steps=16, **options):
    own = {"n_steps": 8, "n_epochs": 1} if algorithm is MAPPO else {"learning_starts": 8, "buffer_size": 99}
    game = Game(team("a", "b", observed=SCENE, action=action), observe=noise, pay=lambda game, agent: game.rng.normal())
    model = algorithm(policy, game, 0.003, batch_size=8, policy_kwargs=options, seed=0, device="cpu", **own)
    return model.learn(steps) if steps else model


def test_a_slice_finds_entities_in_a_flat_vector():
    def build(**cut):
        spec = [{"type": "slice", "input": "observation", **cut}, {"type": "dense"}, {"type": "entity_pooling"}]
        return MAPPO("EntityPolicy", Game(team("a", observed=Box(0, 9, (8,)))), policy_kwargs={"network_spec": spec})

    model = build(start=1, stop=7, n_entities=3, of=8)
    first, reordered, mixed_up = (
        act(model, {"a": np.float32(list(digits))})["a"] for digits in ("01234560", "95612349", "02134560")
    )
    assert reordered == pytest.approx(first, abs=1e-7)
    assert mixed_up != pytest.approx(first, abs=1e-5)
    for cut, message in (
        ({"stop": 9}, "Stay within"),
        ({"n_entities": 3}, "multiple of 3"),
        ({"of": 9}, "vector of 9"),
    ):
        with pytest.raises(ValueError, match=message):
            build(**cut)


def test_max_pooling_has_torchs_gradient_also_at_ties():
    values, shares = th.randint(3, (2, 4, 3, 5)).float().requires_grad_(), th.randn(2, 4, 5)
    pooled = EntityPooling(2, entities(4, 3), pool="max").forward(Context(values), values)
    assert th.equal(*(th.autograd.grad(result, values, shares)[0] for result in (pooled, values.amax(2))))


def scene(mask=(1, 0, 1, 1), exists=(1, 1, 1, 0)):
    rng = np.random.default_rng(1)
    return {
        "own": rng.normal(size=2),
        "food": rng.normal(size=(4, 3)),
        "lidar": rng.random(5),
        "food_mask": np.array(mask),
        "food_exists": np.array(exists),
    }


def moved(seen, entity):
    return seen | {"food": seen["food"] + 3 * np.eye(4)[entity][:, None]}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MAPPO, {}),
        (MAPPO, {"network_spec": EVERY_LAYER}),
        (MAPPO, {"policy": "EntityLstmPolicy"}),
        (MADDPG, {}),
        (MASAC, {}),
    ],
)
def test_order_and_hidden_entities_make_no_difference_and_visible_ones_do(algorithm, options):
    model, seen = make(algorithm, **options), scene()
    reordered = seen | {key: seen[key][[2, 3, 1, 0]] for key in ("food", "food_mask", "food_exists")}
    answer = act(model, {"a": seen})["a"]
    np.testing.assert_allclose(act(model, {"a": reordered})["a"], answer, atol=1e-6)
    assert [act(model, {"a": moved(seen, entity)})["a"] == answer for entity in range(4)] == [False, True, False, True]
    assert np.isfinite(act(model, {"a": scene(mask=(0, 0, 0, 0))})["a"])


@pytest.mark.parametrize("omniscient", [True, False])
def test_an_omniscient_critic_sees_hidden_entities_but_no_padding(omniscient):
    model = make(omniscient_critic=omniscient)
    value, hidden, padding = (
        model.predict_with_values({"a": seen})[1] for seen in (scene(), moved(scene(), 1), moved(scene(), 3))
    )
    assert (hidden != value, padding != value) == (omniscient, False)


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, MASAC, IDQN])
def test_only_a_visible_entity_or_nobody_is_picked(algorithm):
    model = make(algorithm, Dict(eat_food=Discrete(5), say=Discrete(2)), steps=0)
    seen_by_a, game = [], model.env.get_attr("env")[0]
    game.observe = lambda game, agent: (seen := noise(game, agent), agent == "a" and seen_by_a.append((game.t, seen)))[
        0
    ]
    model.learn(40)
    allowed = [np.append(1, seen["food_mask"] & seen["food_exists"]) for step, seen in seen_by_a if step < 5]
    picks = [action["eat_food"] for action in game.actions_of("a")]
    assert all(flags[pick] for flags, pick in zip(allowed, picks, strict=False))
    assert len(set(picks)) > 3
    assert finite(model)


@pytest.mark.parametrize(("algorithm", "options"), [(MADDPG, {}), (MASAC, {"pooled_critic": True, "net_arch": [8, 8]})])
def test_a_critic_knows_which_entity_was_picked(algorithm, options):
    model, seen = make(algorithm, Dict(eat_food=Discrete(5)), **options), scene()
    swapped = seen | {"food": seen["food"][[2, 1, 0, 3]]}
    first, second = (
        [model.q_values({"a": s}, {"a": {"eat_food": pick}})["a"] for s in (seen, swapped)] for pick in (0, 1)
    )
    assert first[0] == pytest.approx(first[1], abs=1e-5)
    assert second[0] != pytest.approx(second[1], abs=1e-3)


def test_a_pick_follows_its_entity_through_a_reordering():
    model, seen = make(action=Dict(eat_food=Discrete(4))), scene((1, 1, 1, 1), (1, 1, 1, 1))
    pick = act(model, {"a": seen})["a"]["eat_food"]
    for shift in (1, 2, 3):
        assert (
            act(model, {"a": seen | {"food": np.roll(seen["food"], shift, 0)}})["a"]["eat_food"] == (pick + shift) % 4
        )


def test_with_a_choice_for_each_entity_hidden_ones_get_the_first_option():
    spec = [{"type": "dense", "input": "food", "output": "action", "units": 3}, {"type": "dense", "input": "own"}]
    model = make(action=MultiDiscrete([3] * 4), network_spec=spec, steps=0)
    batch = {key: np.repeat(value[None], 100, 0) for key, value in scene().items()}
    assert [sorted(set(column)) for column in model.predict({"a": batch})[0]["a"].T] == [[0, 1, 2], [0], [0, 1, 2], [0]]


def test_attention_convolution_and_lstm_equal_torchs():
    th.manual_seed(0)
    values, visible = th.randn(1, 4, 3, 5), th.tensor([1.0, 0, 1])
    context, node = Context(visible.view(1, 3, 1).expand(-1, -1, 5)), Node(4, 3, np.arange(3)[:, None])
    ours, theirs = ResidualSelfAttention(1, node, layer_norm=False), th.nn.MultiheadAttention(4, 2)
    theirs.in_proj_weight.data, theirs.in_proj_bias.data = (
        ours.queries_keys_values.weight[0],
        ours.queries_keys_values.bias[0, :, 0],
    )
    theirs.out_proj.weight.data, theirs.out_proj.bias.data = ours.linear.weight[0], ours.linear.bias[0, :, 0]
    rows = values[0].permute(1, 2, 0)
    expected = rows + theirs(rows, rows, rows, key_padding_mask=(visible == 0).expand(5, -1))[0]
    th.testing.assert_close(ours(context, values)[0].permute(1, 2, 0), expected)

    for size in (2, 3):
        ours = CircularConvolution(1, entities(4, 3), filters=2, kernel_size=size, activation=None)
        padded = functional.pad(values[0].permute(2, 0, 1), ((size - 1) // 2, size // 2), mode="circular")
        kernel = ours.dense.linear.weight[0].view(2, size, 4).mT
        th.testing.assert_close(
            ours(context, values)[0].permute(2, 0, 1),
            functional.conv1d(padded, kernel, ours.dense.linear.bias[0, :, 0]),
        )

    ours, theirs = Lstm(1, Node(4), units=2), th.nn.LSTM(4, 2)
    theirs.weight_ih_l0.data, theirs.weight_hh_l0.data = ours.linear.weight[0], ours.recurrent_weight[0]
    theirs.bias_ih_l0.data, theirs.bias_hh_l0.data = ours.linear.bias[0, :, 0], th.zeros(8)
    sequence = RnnSequence(th.randn(1, 4, 5), starts=th.tensor([True, False, True]).view(1, 1, 1, 3, 1))
    hiddens, _ = ours(values.flatten(2), sequence, acting=th.ones(1, 1, 1, 3, 5, dtype=bool))
    expected = th.cat([theirs(rows[:2])[0], theirs(rows[2:])[0]])
    th.testing.assert_close(hiddens[0].T, expected.flatten(0, 1))


def test_statistics_are_shared_by_visible_entities_and_leave_masks_alone():
    model = make(variance_floor=0.01, steps=0)
    seen = scene() | {
        "food": np.array([[1, 5, 0], [99, 99, 99], [3, 5, 0.02], [99, 99, 99]]),
        "own": np.array([4.0, 4]),
    }
    packed = model.roster.pack({"a": seen})[0]

    def normalized():
        model.policy.normalizer.refresh()
        vector = model.policy.normalized(model.policy.tensors(packed)).vectors[0][0, :, 0].numpy()
        return model.roster.blocks[0].observation.unpack({"vector": vector})

    assert normalized()["own"].tolist() == [4, 4]
    model.policy.normalizer.update(packed)
    np.testing.assert_allclose(normalized()["food"], [[-1, 0, -0.1], [5, 5, 5], [1, 0, 0.1], [5, 5, 5]], atol=1e-5)
    assert normalized()["food_mask"].tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
@pytest.mark.parametrize(
    ("options", "learning"),
    [
        ({"freeze": ["*/embed", "critic/*"]}, lambda name: "actor" in name and "layers.4" not in name),
        ({"train_only": "critic/head"}, lambda name: "critic" in name and "encoder" not in name),
    ],
    ids=["freeze", "train_only"],
)
def test_freezing_by_name(algorithm, options, learning):
    model = make(algorithm, steps=0, network_spec=EVERY_LAYER, **options)
    before = weights(model)
    for name, parameter in model.learn(16).policy.named_parameters():
        if "target" not in name:
            assert th.equal(parameter, before[name]) != learning(name), name


def test_weight_decay_shrinks_kernels_alone_and_output_layers_start_small():
    model = make(action=Discrete(1), steps=0, network_spec=EVERY_LAYER, weight_decay=1.0, optimizer_class=th.optim.SGD)
    assert first_layer(model.policy.actor).weight.norm(dim=2).flatten().tolist() == pytest.approx([0.01] * 2)
    before = weights(model)
    for name, parameter in model.learn(8).policy.actor.named_parameters(prefix="actor"):
        th.testing.assert_close(
            parameter, before[name] * (0.997 if name.endswith("weight") and "norm" not in name else 1)
        )


def test_an_auxiliary_loss_counts_hidden_entities_and_trains_its_layers():
    spec = [
        {"type": "dense", "input": "food", "output": "guess", "units": 3, "activation": None},
        {"type": "auxiliary_loss", "input": "guess", "target": "food", "weight": 2},
        {"type": "dense", "input": "own"},
    ]
    model = make(steps=0, network_spec=spec, normalize_observations=False)
    actor = model.policy.actor
    layer = encoder_of(actor).layers[0].linear
    make_constant(layer, 0)
    actor(model.policy.tensors(model.roster.pack({"a": scene()})[0]), training=True)
    assert sum(actor.take_auxiliary_losses()).item() == pytest.approx(2 * np.square(scene()["food"][:3]).mean())
    model.learn(8)
    assert layer.weight.diagonal(dim1=1, dim2=2).min() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network_spec": [{"type": "dence"}]}, "Layer 0 of network_spec for agent 'a'.*Did you mean 'dense'"),
        ({"v_network_spec": [*EVERY_LAYER, {"type": "dense", "unit": 3}]}, "Layer 10 of v_network_spec.*mean 'units'"),
        ({"network_spec": [{"type": "dense", "input": "fod"}]}, "Layer 0.*no node 'fod' yet. Did you mean 'food'"),
        ({"network_spec": [{"type": "dense", "input": "food"}]}, "must leave a vector in the node 'main'"),
        ({"network_spec": [{"type": "entity_pooling", "input": "own"}]}, "Layer 0.*entity_pooling.*is a vector"),
        ({"network_spec": [{"type": "entity_concat", "input": ["own", "food"]}]}, r"Layer 0.*widths \[2, 3\]"),
        ({"network_spec": [{"type": "residual_sa_block", "input": "food"}]}, "Layer 0.*3 wide, which 2 heads"),
        ({"network_spec": [{"type": "dense", "input": "own", "output": "action"}]}, "Layer 0.*writes the action"),
        ({"network_spec": ["dense"]}, "Layer 0.*A layer is a dict"),
        ({"v_network_spec": EVERY_LAYER, "share_features_extractor": True}, "v_network_spec would go unused"),
        ({"policy": "EntityLstmPolicy", "network_spec": [{"type": "dense", "input": "own"}]}, "has no lstm layer"),
        ({"freeze": "actor/atention"}, "matches no layer. Did you mean 'actor/attention'"),
    ],
)
def test_a_bad_spec_is_refused_naming_the_layer(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
def test_a_team_of_three_loads_onto_six(algorithm, tmp_path):
    def spread(count):
        return make_vec_env(
            "batched/simple_spread", env_kwargs={"N": count, "entity_observations": True, "continuous_actions": True}
        )

    own = {"n_steps": 8} if algorithm is MAPPO else {"learning_starts": 8, "buffer_size": 99}
    # A mean does not change when every entity is there twice.
    spec = [{"type": "dense", "input": "landmarks"}, {"type": "entity_pooling"}]
    three = algorithm(
        "EntityPolicy", spread(3), 0.03, policy_groups="shared", policy_kwargs={"network_spec": spec}, seed=0, **own
    ).learn(16)
    three.save(tmp_path / "three")
    six = load(tmp_path / "three", spread(6))
    seen = three.roster.agent_spaces["agent_0"][0].sample()
    doubled = seen | {"landmarks": np.tile(seen["landmarks"], (2, 1)), "others": np.zeros((5, 2))}
    np.testing.assert_allclose(
        act(six, {"agent_5": doubled})["agent_5"], act(three, {"agent_0": seen})["agent_0"], atol=1e-6
    )
    assert same_weights(six.learn(16), load(tmp_path / "three", spread(6)).learn(16))
    with pytest.raises(ValueError, match="do not carry over to agent 'agent_0'.*its spaces are"):
        load(tmp_path / "three", make_vec_env("batched/simple_spread", env_kwargs={"entity_observations": True}))
    algorithm("EntityPolicy", spread(3), **own).save(tmp_path / "default")
    with pytest.raises(ValueError, match="do not carry over to agent 'hider_0'.*no agent of its role"):
        load(tmp_path / "default", "batched/hide_and_seek")


@pytest.mark.parametrize("n_entities", [3, 9], ids=["by arithmetic", "by torch"])
def test_attention_is_the_softmax_of_scaled_dot_products(n_entities):
    generator = th.Generator().manual_seed(0)
    projected = th.randn(2, 3, 2, 4, n_entities, 5, generator=generator)
    bias = th.randn(2, 1, n_entities, 5, generator=generator)
    attended = attention(projected, bias)
    for slot, head, sample in np.ndindex(2, 2, 5):
        queries, keys, values = projected[slot, :, head, :, :, sample]
        shares = (queries.T @ keys / 2 + bias[slot, 0, :, sample]).softmax(1)
        th.testing.assert_close(attended[slot, head, :, :, sample], values @ shares.T)
