"""Envs in worker processes, several to a worker."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_marl.envs.contract import speaks_contract
from sb3_marl.envs.fingerprint import Fingerprint, fingerprint_of_env
from sb3_marl.envs.local import LocalVecEnv
from sb3_marl.envs.names import NAME, name_of
from sb3_marl.envs.shared_steps import OtherInfos, SharedSteps
from sb3_marl.utils.processes import join_or_kill, kill_descendants, start_without_main_module, wait_for_parent_to_end

_SECONDS_TO_EXIT = 3.0
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_AWAKE = 0.004
#: As a request, it asks for a step with the shared actions. As an answer, it says that all results are shared.
_SEE_SHARED_MEMORY = b""


class WorkerVecEnv(VecEnv):
    """Gives the same data as a ``DummyVecEnv``. A worker's error is raised here, with its traceback."""

    def __init__(self, factory: Callable[[], gymnasium.Env], n_envs: int, n_workers: int) -> None:
        #: The indices of each worker's envs.
        self._shares = [share.tolist() for share in np.array_split(np.arange(n_envs), n_workers)]
        try:
            cloudpickle.dumps(factory)
        except Exception as error:
            raise ValueError(
                f"The env factory cannot be sent to a worker process ({error}). Create such objects inside the "
                "factory, or use n_workers=0."
            ) from error
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        # multiprocessing runs this at exit too, before it waits for its children.
        self._shut_down = Finalize(self, _shut_down, (self._pipes, self._processes), exitpriority=0)
        #: The workers whose answers have not been read yet.
        self._busy: list[int] = []
        context = multiprocessing.get_context("spawn")
        for _ in self._shares:
            ours, theirs = context.Pipe()
            # Not a daemon, so that an env may start processes of its own.
            process = context.Process(target=_serve, args=(theirs,))
            start_without_main_module(process)
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self._send({worker: ("build", (factory, len(share))) for worker, share in enumerate(self._shares)})
        observation_space, action_space, metadata, name = self._receive()[0]
        super().__init__(n_envs, observation_space, action_space)
        self.metadata = metadata
        setattr(self, NAME, name)
        self._shared = self._share_memory() if speaks_contract(self) else None

    def _share_memory(self) -> SharedSteps | None:
        """None if there is too little, as under Docker's limit of 64 MB. The pipes then carry the arrays."""
        assert isinstance(self.observation_space, gymnasium.spaces.Dict)
        try:
            shared = SharedSteps(self.observation_space, self.action_space, self.num_envs)
        except OSError:
            return None
        try:
            places = [(shared.memory.name, self.num_envs, share[0]) for share in self._shares]
            self._send({worker: ("attach", place) for worker, place in enumerate(places)})
            self._receive()
        finally:
            # Without its name, the memory ends with the last process that uses it, even if all are killed.
            shared.memory.unlink()
        return shared

    def reset(self) -> VecEnvObs:
        self._send(
            {
                worker: ("reset", ([self._seeds[i] for i in share], [self._options[i] for i in share]))
                for worker, share in enumerate(self._shares)
            }
        )
        self._reset_seeds()
        self._reset_options()
        return _concatenate(self._receive())

    def step_async(self, actions: np.ndarray) -> None:
        # As in DummyVecEnv. It tells a model that its env has been stepped.
        self.actions = actions
        shared = self._shared
        if shared is None or (actions.shape, actions.dtype) != (shared.actions.shape, shared.actions.dtype):
            self._send({worker: ("step", (actions[share],)) for worker, share in enumerate(self._shares)})
            return
        self._get_ready()
        shared.actions[:] = actions
        for worker in range(len(self._shares)):
            self._send_to(worker, _SEE_SHARED_MEMORY)

    def step_wait(self) -> VecEnvStepReturn:
        answers = self._receive()
        if self._shared is not None:
            return self._shared.read({env_index: info for answer in answers for env_index, info in answer.items()})
        observations, rewards, dones, infos = zip(*answers, strict=True)
        return _concatenate(observations), np.concatenate(rewards), np.concatenate(dones), sum(infos, [])

    def close(self) -> None:
        self._shut_down()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask("set_attr", indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._ask("env_method", indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask("env_is_wrapped", indices, wrapper_class)

    def fingerprint_of_first_env(self, skipped: Collection[int]) -> Fingerprint:
        self._send({0: ("fingerprint", (skipped,))})
        return self._receive()[0]

    def _ask(self, method: str, indices: VecEnvIndices, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a ``VecEnv`` method in the workers that hold these envs, and return a result for each env."""
        all_indices: list[int] = sum(self._shares, [])
        wanted = all_indices if indices is None else [all_indices[index] for index in self._get_indices(indices)]
        asked = [[index for index in share if index in wanted] for share in self._shares]
        self._send(
            {
                worker: ("ask", (method, [index - self._shares[worker][0] for index in own], args, kwargs))
                for worker, own in enumerate(asked)
                if own
            }
        )
        answers = dict(zip(sum(asked, []), sum(self._receive(), []), strict=True))
        return [answers[index] for index in wanted]

    def _send(self, requests: dict[int, tuple[str, tuple]]) -> None:
        self._get_ready()
        for worker, request in requests.items():
            self._send_to(worker, cloudpickle.dumps(request))

    def _get_ready(self) -> None:
        if not self._shut_down.still_active():
            raise RuntimeError("This VecEnv is closed, or one of its workers has failed. Make a new one.")
        # Answers that an interrupt left unread would otherwise be taken for the next ones.
        self._receive()

    def _send_to(self, worker: int, message: bytes) -> None:
        with suppress(OSError):  # A dead worker is reported when its answer is due.
            self._pipes[worker].send_bytes(message)
        self._busy.append(worker)

    def _receive(self) -> list[Any]:
        answers = []
        missing_attribute = None
        while self._busy:
            worker = self._busy[0]
            status, answer = self._next_answer(worker)
            self._busy.pop(0)
            if status == "no attribute":
                missing_attribute = answer
            elif status != "ok":
                self._busy.clear()
                self.close()
                error_type = ValueError if status == "refused" else RuntimeError
                raise error_type(f"Env worker {worker} {answer}")
            answers.append(answer)
        if missing_attribute:
            raise AttributeError(missing_attribute)
        return answers

    def _next_answer(self, worker: int) -> tuple[str, Any]:
        pipe = self._pipes[worker]
        process = self._processes[worker]
        with suppress(EOFError, OSError):
            while not pipe.poll(_SECONDS_BETWEEN_CHECKS):
                if not process.is_alive():
                    raise EOFError
            message = pipe.recv_bytes()
            return ("ok", {}) if message == _SEE_SHARED_MEMORY else ForkingPickler.loads(message)
        process.join(_SECONDS_TO_EXIT)
        return "died", f"died with exit code {process.exitcode}. Use n_workers=0 to debug the env in this process."


class _Worker:
    """One worker's envs. Its methods are the requests."""

    venv: LocalVecEnv
    shared: SharedSteps | None = None
    first_index = 0

    def build(self, factory: Callable[[], gymnasium.Env], n_envs: int) -> tuple:
        self.venv = LocalVecEnv([factory] * n_envs)
        return self.venv.observation_space, self.venv.action_space, self.venv.metadata, name_of(self.venv)

    def reset(self, seeds: list, options: list) -> VecEnvObs:
        self.venv._seeds = seeds
        self.venv._options = options
        return self.venv.reset()

    def attach(self, name: str, n_envs: int, first_index: int) -> None:
        assert isinstance(self.venv.observation_space, gymnasium.spaces.Dict)
        self.shared = SharedSteps(self.venv.observation_space, self.venv.action_space, n_envs, name)
        self.first_index = first_index

    def step(self, actions: np.ndarray) -> VecEnvStepReturn | OtherInfos:
        result = self.venv.step(actions)
        return result if self.shared is None else self.shared.write(self.first_index, result)

    def shared_step(self) -> bytes:
        assert self.shared is not None
        # The env may keep its actions, so it gets a copy.
        other_infos = self.step(self.shared.actions[self.first_index :][: self.venv.num_envs].copy())
        return cloudpickle.dumps(("ok", other_infos)) if other_infos else _SEE_SHARED_MEMORY

    def fingerprint(self, skipped: Collection[int]) -> Fingerprint:
        return fingerprint_of_env(self.venv.envs[0], skipped)

    def ask(self, method: str, indices: list[int], args: tuple, kwargs: dict) -> list:
        return getattr(self.venv, method)(*args, indices=indices, **kwargs) or [None] * len(indices)


def _serve(pipe: Connection) -> None:
    # Ctrl-C and schedulers signal the whole process group. The parent decides when to stop, after saving;
    # a worker leaves when the pipe closes.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, daemon=True).start()
    worker = _Worker()
    with suppress(EOFError, OSError):
        while True:
            _stay_awake(pipe)
            message = pipe.recv_bytes()
            request = None
            try:
                if message == _SEE_SHARED_MEMORY:
                    answer = worker.shared_step()
                else:
                    # Unpacking can fail too, when the factory needs a module that this process cannot import.
                    request, arguments = ForkingPickler.loads(message)
                    answer = cloudpickle.dumps(("ok", getattr(worker, request)(*arguments)))
            except Exception as error:
                if request == "ask" and isinstance(error, AttributeError):
                    answer = cloudpickle.dumps(("no attribute", str(error)))
                else:
                    status = "refused" if isinstance(error, ValueError) else "failed"
                    answer = cloudpickle.dumps((status, f"failed: {error}\n\n{traceback.format_exc()}"))
            pipe.send_bytes(answer)
    if hasattr(worker, "venv"):
        worker.venv.close()


def _stay_awake(pipe: Connection) -> None:
    """Busy-wait a moment for the next request, since waking an idle core takes a good part of a step."""
    if sys.platform != "win32":
        deadline = time.monotonic() + _SECONDS_AWAKE
        while time.monotonic() < deadline and not pipe.poll():
            os.sched_yield()


def _exit_when_orphaned() -> None:
    """A worker whose env is stuck never sees its pipe close, and a parent that was killed cannot kill it."""
    wait_for_parent_to_end()
    time.sleep(_SECONDS_TO_EXIT)
    kill_descendants(os.getpid())
    os._exit(1)


def _shut_down(pipes: list[Connection], processes: list[BaseProcess]) -> None:
    for pipe in pipes:
        pipe.close()
    join_or_kill(processes, _SECONDS_TO_EXIT)


def _concatenate(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)
