"""``compile=True`` with other GPUs, older versions of torch, other users on the machine, and Ctrl-C."""

import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch as th
from gymnasium.spaces import Discrete
from torch import fx
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from sb3_marl import IDQN, IPPO, MASAC
from sb3_marl.backends.compiling import NotCompilableError, kernels
from tests.accelerator import Accelerator, graph_on_device
from tests.games import Game, clock, team
from tests.helpers import same_weights, weights
from tests.helpers.backends import n_graphs, without_kernels
from tests.helpers.training import n_updates

pytestmark = pytest.mark.filterwarnings("error:The update runs uncompiled")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's modes")


def tiny(algorithm=IDQN, options=None, **settings):
    own = {"n_steps": 4, "n_epochs": 1} if algorithm is IPPO else {"learning_starts": 4, "gradient_steps": 1}
    game = Game(team("a", action=Discrete(2)), observe=clock)
    options = {"net_arch": [2], "optimizer_kwargs": {"eps": 1e-2}} | (options or {})
    return algorithm("MlpPolicy", game, batch_size=4, policy_kwargs=options, seed=0, **own | settings)


def test_a_cuda_graph_is_captured_and_replayed_on_the_models_gpu(monkeypatch):
    second_gpu = th.device("cuda:1")
    current = [th.device("cuda:0")]
    events = []

    @contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    @contextmanager
    def graph(cuda_graph, stream=None):
        events.append(("capture", current[-1], stream))
        yield

    monkeypatch.setattr(th.cuda, "device", device)
    monkeypatch.setattr(th.cuda, "graph", graph)
    monkeypatch.setattr(th.cuda, "Stream", lambda device: f"a stream on {device}")
    monkeypatch.setattr(th.cuda, "CUDAGraph", lambda: mock.Mock(replay=lambda: events.append(("replay", current[-1]))))
    function = kernels.CudaGraph(lambda inputs: [inputs], second_gpu)
    inputs = th.ones(1)
    for _ in range(2):
        function(inputs)
    assert events == [("capture", second_gpu, "a stream on cuda:1"), ("replay", second_gpu)]


def test_adamw_compiles_on_a_device_also_after_plain_steps():
    """torch's AdamW keeps its count of steps on the CPU."""
    options = {"optimizer_class": th.optim.AdamW}
    with Accelerator() as running, without_kernels(graph_on_device):
        model = tiny(options=options, device=running.device).learn(6)
        for model.compile in (True, False):
            model.learn(2, reset_num_timesteps=False)
            assert not model.compile or n_graphs(model)
        found = {name: tensor.cpu() for name, tensor in weights(model).items()}
    plain = tiny(options=options, device="cpu").learn(6)
    for _ in range(2):
        plain.learn(2, reset_num_timesteps=False)
    th.testing.assert_close(found, weights(plain), atol=1e-5, rtol=1e-4)


def test_no_generator_reaches_the_tracer(monkeypatch):
    """Before torch 2.13, it refuses one."""
    create_arg = PythonKeyTracer.create_arg

    def as_in_older_versions(tracer, argument):
        if isinstance(argument, th.Generator):
            raise NotImplementedError(f"argument of type: {type(argument)}")
        return create_arg(tracer, argument)

    monkeypatch.setattr(PythonKeyTracer, "create_arg", as_in_older_versions)
    compiled = mock.Mock(side_effect=lambda module, inputs: module)
    with without_kernels(compiled):
        tiny(MASAC, compile=True, learning_starts=1, gradient_steps=1, policy_delay=1, device="cpu").learn(2)
    assert compiled.call_count == 1


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Returns the folder and the options that Inductor would get, on a machine with these folders."""
    (tmp_path / "shared").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # As torch does, when it is imported.
    monkeypatch.setattr(th._inductor, "compile", lambda module, inputs, options: (Path(cache_dir()), options))
    return lambda: kernels.compiled(fx.symbolic_trace(th.nn.Identity()), [])


@posix_only
def test_the_cache_is_in_a_folder_that_only_the_user_can_write(build, tmp_path):
    planted = Path(default_cache_dir())
    planted.mkdir()
    planted.chmod(0o777)
    folder, options = build()
    assert folder.is_relative_to(tmp_path / "home")
    assert folder.stat().st_mode & 0o777 == 0o700
    assert options["cpp_cache_precompile_headers"] is False
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(planted)

    planted.chmod(0o755)
    assert "cpp_cache_precompile_headers" not in build()[1]
    folder.chmod(0o777)
    with pytest.raises(NotCompilableError, match="other users can write to .* Set TORCHINDUCTOR_CACHE_DIR"):
        build()


def test_the_users_own_choice_of_a_cache_stands(build, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    assert build()[0] == tmp_path / "chosen"


def compile_until_ctrl_c(module, inputs):
    """The C++ compiler gets the signal too, and torch reports its death."""
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        raise RuntimeError("C++ compile error")


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with without_kernels(compile_until_ctrl_c):
        yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_while_compiling_is_a_plain_interrupt(ctrl_c):
    model = tiny(compile=True)
    before = list(map(th.clone, model.policy.parameters()))
    with pytest.raises(KeyboardInterrupt):
        model.learn(8)
    assert all(map(th.equal, before, model.policy.parameters()))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_stops_training_later_gets_a_whole_model_at_once(ctrl_c):
    """The command line has such a handler."""
    received = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    model = tiny(compile=True, gradient_steps=3).learn(8, lambda *_: not received)
    assert (received, n_updates(model)) == ([signal.SIGINT], 3)
    assert same_weights(model, tiny(gradient_steps=3).learn(8, lambda locals, _: n_updates(locals["self"]) < 3))
