"""``compile=True`` makes the updates that plain code makes.

Building kernels takes half a minute, so most tests run the traced graph as it is. Those marked ``built`` do not.
"""

import copy
import random
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from examples.facmac import FACMAC
from sb3_marl import HAPPO, IDDPG, IPPO, MADDPG, MAPPO, MATD3, League, load, make_vec_env
from sb3_marl.extend import Loss, setting
from tests import process_state
from tests.families import CASES, Masked
from tests.games import Game, team
from tests.helpers import capture_logs, finite, same_weights, weights
from tests.helpers.backends import n_graphs, with_a_twin_rank, without_kernels
from tests.helpers.buffers import Road
from tests.helpers.networks import first_layer
from tests.helpers.training import n_updates
from tests.learner.changes import Change

pytestmark = [
    pytest.mark.filterwarnings("error:The update runs uncompiled"),
    pytest.mark.filterwarnings("ignore:.*masks"),
]


@pytest.fixture(autouse=True)
def kernels_only_if_marked(request):
    with nullcontext() if "built" in request.keywords else without_kernels():
        yield


def build(algorithm, env, policy="MlpPolicy", options=None, **settings):
    """Tracing takes time for each weight, so the networks are linear unless ``options`` say otherwise.

    With its usual ``eps``, Adam makes a full step even of a gradient that is only rounding.
    """
    own = {"n_steps": 8, "n_epochs": 2} if issubclass(algorithm, MAPPO | HAPPO) else {"learning_starts": 8}
    options = {"net_arch": [], "optimizer_kwargs": {"eps": 1e-2}} | (options or {})
    if policy in ("MultiInputPolicy", "CnnPolicy"):
        options["features_extractor_kwargs"] = {"cnn_output_dim": 8}
    common = {"batch_size": 8, "learning_rate": LinearSchedule(0.03, 0.01, 1), "seed": 0, "device": "cpu"}
    return algorithm(policy, env, policy_kwargs=options, **common | own | settings)


def spread():
    return make_vec_env("batched/simple_spread", env_kwargs={"continuous_actions": True})


def assert_agree(make_model, n_steps=24, callback=lambda: None):
    logs = {}
    models = {}
    for compile in (False, True):
        model = models[compile] = make_model(compile=compile)
        logs[compile] = capture_logs(model)
        model.learn(n_steps, callback()).dump_logs()
    assert n_graphs(models[True])
    assert n_updates(models[True]) == n_updates(models[False]) > 2
    th.testing.assert_close(weights(models[True]), weights(models[False]), atol=1e-4, rtol=1e-4)
    plain, compiled = ({key: value for key, value in log.items() if key.startswith("train/")} for log in logs.values())
    assert compiled == pytest.approx(plain, abs=1e-4, rel=1e-3, nan_ok=True)
    return models[True]


@pytest.mark.parametrize(("algorithm", "policy", "settings", "options"), [*CASES, (HAPPO, "MlpPolicy", {}, {})])
def test_agrees_with_plain_updates_while_agents_come_and_go(algorithm, policy, settings, options):
    def make_model(compile):
        env = Masked(algorithm, policy)
        depth = {"net_arch": [8, 8]} if {"late_actions", "pooled_critic"} & options.keys() else {"net_arch": [8]}
        return build(algorithm, env, policy, options | depth, max_grad_norm=0.3, compile=compile, **settings)

    model = assert_agree(make_model)
    most_graphs = {"MATD3": 2, "MASAC": 2, "GASIL": 3, "HAPPO": 3, "IDQN": 2, "VDN": 2, "QMIX": 2}
    assert n_graphs(model) <= most_graphs.get(algorithm.__name__, 1)


def test_a_users_algorithm_compiles():
    assert_agree(lambda compile: build(FACMAC, spread(), compile=compile))


@pytest.mark.built
def test_built_kernels_agree_for_td3():
    """The actors' sizes are such that each of the faster matrix products is used."""
    settings = {"options": {"net_arch": {"pi": [12], "qf": []}}, "batch_size": 12, "policy_delay": 1}
    models = {compile: build(MATD3, spread(), compile=compile, **settings) for compile in (False, True)}
    with process_state.unchanged("Compiling", process_state.settings, process_state.generators):
        assert_agree(lambda compile: models[compile])


@pytest.mark.built
def test_built_kernels_agree_for_ppo_with_schedules_an_anchor_early_stops_and_another_rank():
    schedule = LinearSchedule(0.3, 0.1, 1)
    settings = {"ent_coef": schedule, "clip_range": schedule, "anchor_coef": schedule, "anchor_tau": 0.3, "n_epochs": 9}
    settings |= {"distributed": True, "n_steps": 12, "batch_size": 12}

    def make_model(compile):
        env = Masked(IPPO, "MlpPolicy")
        return build(IPPO, env, target_kl=0.01, compile=compile, **settings)

    with with_a_twin_rank():
        model = assert_agree(make_model, n_steps=72)
    assert n_graphs(model) == 1
    assert n_updates(model) < 3 * 9


@pytest.mark.parametrize("algorithm", [IDDPG, IPPO])
def test_packed_batches_compile(algorithm):
    own = {"n_steps": 10, "batch_size": 10} if algorithm is IPPO else {"learning_starts": 12, "gradient_steps": 1}
    model = assert_agree(lambda compile: build(algorithm, Road(), policy_groups="by_role", compile=compile, **own), 20)
    assert all(len(values) < len(model.agents) for values in model.updater.metrics.values())


def test_a_league_compiles():
    def train(compile):
        settings = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-2}}}
        league = League(IPPO, make_vec_env("batched/tictactoe", 8), seed=0, device="cpu", compile=compile, **settings)
        return league.learn(192).model_for("player_1")[0]

    compiled = train(compile=True)
    assert n_graphs(compiled) == 1
    th.testing.assert_close(weights(compiled), weights(train(compile=False)), atol=1e-4, rtol=1e-4)


def test_a_setting_that_a_callback_changes_takes_effect():
    def change(model):
        model.preactivation_penalty = 0.01 if model.num_timesteps < 16 else 3.0
        model.tau = model.num_timesteps / 100

    model = assert_agree(lambda compile: build(MADDPG, spread(), compile=compile), callback=lambda: Change(change))
    assert n_graphs(model) == 1


@pytest.mark.parametrize("name", ["preactivation_penalty", "max_grad_norm"])
def test_a_setting_that_never_settles_is_named(name):
    model = build(MADDPG, spread(), compile=True)
    with pytest.warns(UserWarning, match=f"uncompiled, because it reads {name}, which keeps changing"):
        model.learn(24, Change(lambda model: setattr(model, name, model.num_timesteps)))


def at_step_16(change):
    return lambda: Change(lambda model: model.num_timesteps == 16 and change(model))


class Weighted(MADDPG):
    weight = 0.0
    weights: dict = setting(None, "The weight of each loss.")

    def compute_actor_loss(self, batch, noise):
        return Loss((self.weight + self.weights["actor"][0]) * super().compute_actor_loss(batch, noise).terms)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "weight", 1.0),
        lambda model: model.weights["actor"].insert(0, 1.0),
    ],
    ids=["a class attribute", "a dict, in place"],
)
def test_other_changes_of_the_model_take_effect(change):
    def make_model(compile):
        return build(Weighted, spread(), weights={"actor": [0.0]}, compile=compile)

    assert_agree(make_model, callback=at_step_16(change))


@pytest.mark.parametrize("number", [int, np.float64])
def test_any_kind_of_number_in_a_batch_may_change(number):
    def make_model(compile):
        return build(MADDPG, spread(), return_bound=1, learning_starts=28, compile=compile)

    def change(model):
        model.return_bound = number(1 if model.num_timesteps < 36 else 20)

    assert_agree(make_model, n_steps=44, callback=lambda: Change(change))


class Tempered(th.nn.Linear):
    temperature = 1.0

    def forward(self, features):
        return super().forward(features) / self.temperature


def cool(model):
    for layer in model.policy.modules():
        if isinstance(layer, Tempered):
            layer.temperature = 0.2


def move_the_weights(model):
    th.nn.utils.vector_to_parameters(
        th.nn.utils.parameters_to_vector(model.policy.parameters()).detach(), model.policy.parameters()
    )


@pytest.mark.parametrize("change", [cool, move_the_weights])
def test_acting_and_updates_follow_changes_of_the_networks(change):
    def make_model(compile):
        return build(IPPO, spread(), options={"actor_class": Tempered}, policy_groups="shared", compile=compile)

    assert_agree(make_model, n_steps=40, callback=at_step_16(change))


def test_a_weight_with_another_layout_gets_new_kernels(capsys):
    def transpose_in_memory(model):
        weight = first_layer(model.policy.actor).weight
        weight.data = weight.data.mT.contiguous().mT

    build(IPPO, spread(), compile=True).learn(24, at_step_16(transpose_in_memory)())
    announced = capsys.readouterr().err
    assert announced.count("Compiling IPPO's update") == 2


def test_one_change_counts_once_however_many_graphs_read_it():
    change = at_step_16(lambda model: setattr(model, "ent_coef", 0.1))
    assert_agree(lambda compile: build(HAPPO, spread(), compile=compile), callback=change)


def test_seeding_again_keeps_the_graph():
    reseed = Change(lambda model: model.set_random_seed(model.num_timesteps))
    assert_agree(lambda compile: build(MADDPG, spread(), compile=compile), callback=lambda: reseed)


class Stopping(MADDPG):
    def update(self, batch):
        self.updater.stop_if(batch.rewards[0, 0] < batch.rewards[0, 1])
        self.updater.step("critic", self.compute_critic_loss(batch, self.generator))


def test_a_stop_lasts_for_the_rest_of_the_round():
    assert_agree(lambda compile: build(Stopping, spread(), train_freq=8, gradient_steps=10, compile=compile))


class Agreeing(IPPO):
    def update(self, batch):
        self.updater.agreed([0, 1])
        super().update(batch)


def test_a_graph_does_not_leave_out_what_ranks_agree_on():
    with with_a_twin_rank(), pytest.warns(UserWarning, match="uncompiled, because it calls self.updater.agreed"):
        build(Agreeing, Game(team("a")), distributed=True, compile=True).learn(16)


class WithArguments(IPPO):
    def numbered_update(self, number, batch):
        self.update(batch)

    def run_update(self, update, batch):
        super().run_update(partial(self.numbered_update, n_updates(self)), batch)


def test_arguments_that_never_settle_end_the_compiling():
    with pytest.warns(UserWarning, match="uncompiled, because its arguments keep changing"):
        build(WithArguments, Game(team("a")), n_epochs=10, compile=True).learn(8)


class Drawing(MADDPG):
    def compute_actor_loss(self, batch, noise):
        return Loss(self.draw() * super().compute_actor_loss(batch, noise).terms)


@pytest.mark.parametrize(
    "draw", [lambda model: np.random.random(), lambda model: random.random(), lambda model: model.rng.random()]
)
def test_noise_from_outside_torch_is_not_frozen(draw, monkeypatch):
    monkeypatch.setattr(Drawing, "draw", draw, raising=False)
    with pytest.warns(UserWarning, match="uncompiled, because it draws with NumPy or random"):
        model = build(Drawing, spread(), compile=True).learn(24)
    assert same_weights(model, build(Drawing, spread()).learn(24))


class Branching(MADDPG):
    def compute_actor_loss(self, batch, noise):
        loss = super().compute_actor_loss(batch, noise)
        return loss if loss.terms.sum() > 0 else Loss(2 * loss.terms)


@pytest.mark.parametrize(
    ("algorithm", "options", "cause"),
    [
        (Branching, {}, r"it reads a tensor's value \(.*test_compile.py, line"),
        (MADDPG, {"optimizer_class": th.optim.RMSprop}, "its optimiser, RMSprop, is no plain Adam"),
    ],
)
def test_what_cannot_be_traced_warns_once_and_runs_as_without_compile(algorithm, options, cause):
    with pytest.warns(UserWarning, match=f"The update runs uncompiled, because {cause}") as caught:
        model = build(algorithm, spread(), options=options, compile=True).learn(24)
    assert len(caught) == 1
    assert same_weights(model, build(algorithm, spread(), options=options).learn(24))


@pytest.mark.built
def test_without_a_compiler_it_warns_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (str(tmp_path / "missing"),))
    with pytest.warns(UserWarning, match=r"The update runs uncompiled, because .* C\+\+ compiler") as caught:
        model = build(IPPO, spread(), compile=True).learn(16)
    assert (len(caught), n_updates(model)) == (1, 4)


def test_a_step_that_is_not_finite_changes_nothing():
    model = build(MADDPG, spread(), compile=True).learn(16)
    first_layer(model.policy.critic[0]).bias.data.fill_(1e30)
    model.policy.refresh_statistics()
    before = weights(model)
    with pytest.raises(FloatingPointError, match="The critic loss of agent"):
        model.train(1, 8)
    assert same_weights(before, model)
    assert finite(model)


@pytest.mark.parametrize("algorithm", [MATD3, MAPPO])
def test_resumes_exactly_and_moves_between_the_modes(algorithm, tmp_path):
    model = build(algorithm, spread(), learning_rate=0.01, compile=True).learn(19)
    model.save(tmp_path / "model", include=model.extras)
    twin = copy.deepcopy(model)
    model.learn(13, reset_num_timesteps=False)
    assert same_weights(twin.learn(13, reset_num_timesteps=False), model)
    assert same_weights(load(tmp_path / "model", spread(), device="cpu").learn(13, reset_num_timesteps=False), model)

    with warnings.catch_warnings(action="error"):
        plain = load(tmp_path / "model", spread(), device="cpu", compile=False).learn(5, reset_num_timesteps=False)
    plain.save(tmp_path / "plain", include=model.extras)
    back = load(tmp_path / "plain", spread(), device="cpu", compile=True).learn(8, reset_num_timesteps=False)
    th.testing.assert_close(weights(back), weights(model), atol=1e-4, rtol=1e-4)
