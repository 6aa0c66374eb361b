"""A compiled update follows whatever changes after it was traced, or runs uncompiled."""

import dataclasses
import gc
import itertools
import os
import sys
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Discrete
from torch import nn

from sb3_marl import IDQN, IPPO
from sb3_marl.backends.compiling import NotCompilableError
from sb3_marl.backends.compiling.snapshot import snapshot_of_run
from tests.games import Game, clock, team
from tests.helpers import weights
from tests.helpers.backends import n_graphs, progress_remaining, without_kernels
from tests.learner.changes import Change

pytestmark = pytest.mark.filterwarnings("error:The update runs uncompiled")


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Config:
    shared = 1.0

    def __init__(self):
        self.scale = 1.0
        self.unread = 0
        self.weight_a = 1.0
        self.nested = {"levels": [SimpleNamespace(scale=1.0)]}
        self.slotted = Slotted()
        self.array = np.ones(2)
        self.tensor = th.ones(1)
        self.frozen = {"a"}
        self.recent = deque([1.0], maxlen=1)
        self.event = threading.Event()
        self.teacher = nn.Sequential(nn.Dropout(0.5))
        self.norm = nn.BatchNorm1d(1).eval()
        self.rng = np.random.default_rng(0)

    @property
    def doubled(self):
        return 2 * self.scale


CONFIG = Config()
SCALE = 1.0
COUNTER = itertools.count()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setitem(globals(), "CONFIG", Config())
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    monkeypatch.setattr(Config, "shared", 1.0)
    monkeypatch.setenv("SCALE_OF_THE_LOSS", "1")
    with without_kernels():
        yield


def snapshot_of(read):
    return snapshot_of_run(SimpleNamespace(policy=nn.Module(), updater=None, SETTINGS={}), read, read)


def scale_of(settings):
    return settings.scale


def in_a_closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    return lambda: scale, change


def by_import():
    import tests.learner.test_compile_changes as module

    return module.SCALE


def set_scale():
    CONFIG.scale = 2.0


def normed():
    return CONFIG.norm(th.ones(1, 1))


def replace_the_dropout():
    CONFIG.teacher[0] = nn.Identity()


READS = {
    "a global": (lambda: SCALE, lambda: globals().update(SCALE=2.0)),
    "an attribute": (lambda: CONFIG.scale, set_scale),
    "an argument": (lambda: scale_of(CONFIG), set_scale),
    "a property": (lambda: CONFIG.doubled, set_scale),
    "a closure": in_a_closure(),
    "an import": (by_import, lambda: globals().update(SCALE=2.0)),
    "a class attribute": (lambda: CONFIG.shared, lambda: setattr(Config, "shared", 2.0)),
    "a class attribute, hidden": (lambda: CONFIG.shared, lambda: setattr(CONFIG, "shared", 2.0)),
    "a missing attribute": (lambda: getattr(CONFIG, "later", 1.0), lambda: setattr(CONFIG, "later", 2.0)),
    "a computed name": (lambda: getattr(CONFIG, f"weight_{chr(97)}"), lambda: setattr(CONFIG, "weight_a", 2.0)),
    "containers": (lambda: CONFIG.nested["levels"][0].scale, lambda: vars(CONFIG.nested["levels"][0]).update(scale=2)),
    "a longer list": (lambda: len(CONFIG.nested["levels"]), lambda: CONFIG.nested["levels"].append(None)),
    "a slot": (lambda: CONFIG.slotted.scale, lambda: setattr(CONFIG.slotted, "scale", 2.0)),
    "an array": (lambda: CONFIG.array.sum(), lambda: CONFIG.array.fill(2)),
    "another tensor": (lambda: CONFIG.tensor, lambda: setattr(CONFIG, "tensor", th.ones(1))),
    "a set": (lambda: "a" in CONFIG.frozen, lambda: CONFIG.frozen.symmetric_difference_update("ab")),
    "a deque": (lambda: CONFIG.recent[0], lambda: CONFIG.recent.append(2.0)),
    "an event": (lambda: CONFIG.event.is_set(), lambda: CONFIG.event.set()),
    "the environment": (lambda: os.environ["SCALE_OF_THE_LOSS"], lambda: os.environ.update(SCALE_OF_THE_LOSS="2")),
    "a layer's mode": (lambda: CONFIG.teacher(th.ones(1)), lambda: CONFIG.teacher.eval()),
    "a layer's rate": (lambda: CONFIG.teacher(th.ones(1)), lambda: setattr(CONFIG.teacher[0], "p", 0.1)),
    "another weight": (normed, lambda: setattr(CONFIG.norm, "weight", nn.Parameter(th.zeros(1)))),
    "another buffer": (normed, lambda: setattr(CONFIG.norm, "running_mean", th.ones(1))),
    "another layer": (lambda: CONFIG.teacher(th.ones(1)), replace_the_dropout),
}


@pytest.mark.parametrize(("read", "change"), READS.values(), ids=READS)
def test_a_change_of_what_was_read_is_noticed(read, change):
    snapshot = snapshot_of(read)
    assert not snapshot.changed()
    change()
    assert snapshot.changed()
    assert snapshot.changed()


def test_what_a_partial_holds_is_watched():
    snapshot = snapshot_of(partial(scale_of, CONFIG))
    set_scale()
    assert snapshot.changed() == "scale"


def test_equal_values_and_unread_ones_keep_the_graph():
    snapshot = snapshot_of(lambda: CONFIG.scale * CONFIG.nested["levels"][0].scale * CONFIG.tensor)
    CONFIG.unread += 1
    CONFIG.added = 1
    CONFIG.scale = float("1")
    CONFIG.tensor.fill_(2.0)  # It is an input of the graph.
    CONFIG.nested = {"levels": list(CONFIG.nested["levels"])}
    assert not snapshot.changed()
    CONFIG.nested["levels"].clear()
    assert snapshot.changed() == "nested"


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: time.time(), "it reads time, which may give another value"),
        (lambda: next(COUNTER), "it reads COUNTER, which may give another value"),
        (lambda: Path(__file__).read_text(), "it opens a file"),
    ],
)
def test_what_cannot_be_watched_is_refused(read, cause):
    with pytest.raises(NotCompilableError, match=cause):
        snapshot_of(read)


def test_a_draw_from_a_generator_of_the_users_is_good_for_one_update():
    assert snapshot_of(lambda: CONFIG.rng.random()).changed() == "rng"


def test_recording_patches_no_class_and_gives_back_a_debuggers_hook():
    def debugger(frame, event, argument):
        return None

    def read():
        assert nn.Module.__getattribute__ is object.__getattribute__

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        snapshot_of(read)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


class Scaled(nn.Linear):
    def forward(self, features):
        return CONFIG.scale * super().forward(features)


class Counting(nn.Linear):
    def forward(self, features):
        if th.is_grad_enabled():
            CONFIG.scale *= 0.8
        return CONFIG.scale * super().forward(features)


def trained(algorithm, compile, change, actor_class=Scaled):
    """The change comes at step 8 of 16."""
    CONFIG.scale = 1.0
    own = {"n_steps": 4, "n_epochs": 1} if algorithm is IPPO else {"learning_starts": 4, "gradient_steps": 1}
    options = {"actor_class": actor_class, "net_arch": [], "optimizer_kwargs": {"eps": 1e-2}}
    game = Game(team("a", action=Discrete(2)), observe=clock, pay=lambda game, agent: float(game.actions[agent]))
    model = algorithm("MlpPolicy", game, 0.05, batch_size=4, policy_kwargs=options, seed=0, compile=compile, **own)
    return model.learn(16, Change(lambda model: change(model) if model.num_timesteps == 8 else None))


def assert_follows(algorithm, change, **options):
    plain, compiled = (trained(algorithm, compile, change, **options) for compile in (False, True))
    th.testing.assert_close(weights(compiled), weights(plain), atol=1e-5, rtol=1e-4)
    return compiled


def test_acting_and_updates_follow_an_object_that_a_network_reads():
    assert n_graphs(assert_follows(IPPO, lambda model: setattr(CONFIG, "scale", -3.0))) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.num_timesteps,
        progress_remaining,
        lambda model: model.updater.targets_updated_at,
    ],
    ids=["timesteps", "progress", "targets"],
)
def test_the_counters_of_a_model_are_watched(read):
    """They live in its parts, and the model only forwards them."""
    model = trained(IDQN, False, lambda model: None)
    snapshot = snapshot_of_run(model, read, partial(read, model))
    assert not snapshot.changed()
    model.target_update_interval = 1
    model.learn(8, lambda *_: model.num_timesteps < 20, reset_num_timesteps=False)
    assert snapshot.changed()


def test_a_layer_that_gets_other_parameters_between_two_runs_compiles_again():
    def trained_twice(compile):
        model = trained(IDQN, compile, lambda model: None)
        layer = next(layer for layer in model.actor.modules() if isinstance(layer, Scaled))
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        return model.learn(8, reset_num_timesteps=False)

    th.testing.assert_close(weights(trained_twice(True)), weights(trained_twice(False)), atol=1e-5, rtol=1e-4)


class Shifted(nn.Linear):
    def forward(self, features):
        return super().forward(features) + getattr(self, "shift", 0.0)


def test_a_weight_that_a_callback_adds_takes_each_step_once():
    def add_a_weight(model):
        layer = next(layer for layer in model.actor.modules() if isinstance(layer, Shifted))
        layer.shift = nn.Parameter(th.zeros(1))
        (optimizer,) = model.updater.optimizers.values()
        optimizer.add_param_group({"params": [layer.shift]})

    assert_follows(IDQN, add_a_weight, actor_class=Shifted)


def test_what_the_garbage_collector_calls_during_tracing_is_no_part_of_the_update():
    class Collecting(Scaled):
        def forward(self, features):
            gc.collect(0)
            return super().forward(features)

    def timer(phase, info):
        time.perf_counter()

    gc.callbacks.append(timer)
    try:
        assert n_graphs(trained(IDQN, True, lambda model: None, Collecting)) == 1
    finally:
        gc.callbacks.remove(timer)


def test_a_network_that_changes_what_it_reads_ends_the_compiling():
    with pytest.warns(UserWarning, match="uncompiled, because it reads scale, which keeps changing"):
        assert_follows(IDQN, lambda model: None, actor_class=Counting)


def test_hooks_are_called_for_as_long_as_they_are_there(capsys):
    model = trained(IDQN, True, lambda model: None)
    layer = next(layer for layer in model.actor.modules() if isinstance(layer, Scaled))
    calls = []

    def hook(*arguments):
        calls.append(arguments)

    def add_and_remove_each():
        everywhere = nn.modules.module.register_module_forward_hook
        for register in (layer.weight.register_hook, layer.register_forward_pre_hook, everywhere):
            with register(hook):
                for _ in range(2):
                    calls.clear()
                    model.train(1, 4)
                    assert calls

    capsys.readouterr()
    with pytest.warns(UserWarning, match="uncompiled while a network or an optimiser has a hook") as caught:
        add_and_remove_each()
    assert len(caught) == 1
    layer.weight.grad = None
    model.train(1, 4)
    assert layer.weight.grad is None  # Only a plain update leaves gradients.
    assert "Compiling" not in capsys.readouterr().err
