"""Kills during saves, damaged checkpoints, and memory over a long run: ``python -m benchmarks.durability``."""

import io
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch as th

from sb3_marl import MADDPG, CheckpointError, load, make_vec_env


def spread_model(buffer_size: int, **settings: Any) -> MADDPG:
    env = make_vec_env("batched/simple_spread", 200, env_kwargs={"continuous_actions": True})
    return MADDPG("MlpPolicy", env, buffer_size=buffer_size, gradient_steps=1, seed=0, device="cpu", **settings)


def contents(model: MADDPG) -> list[Any]:
    """All that training goes on from."""
    optimizers = [part.optimizer.state_dict()["state"] for part in (model.actor, model.critic)]
    tensors = [*model.policy.state_dict().values(), *(t for o in optimizers for s in o.values() for t in s.values())]
    buffer = model.replay_buffer.get_state()["arrays"].values() if model.replay_buffer else ()
    return [
        model.num_timesteps,
        model.rng.bit_generator.state,
        *(tensor.numpy().tobytes() for tensor in tensors),
        *(array.tobytes() for array in buffer),
    ]


def corrupt(data: bytes, seed: int) -> bytes:
    """Flip a bit, or overwrite, zero, drop, insert or cut off bytes. Half of it hits the zip's directory."""
    rng = np.random.default_rng(seed)
    start = int(rng.integers(len(data) - 2000 if rng.random() < 0.5 else 0, len(data)))
    size = int(rng.integers(1, 600))
    head, tail = data[:start], data[start + size :]
    return [
        head + bytes([data[start] ^ 1 << int(rng.integers(8))]) + data[start + 1 :],
        head + rng.bytes(size) + tail,
        head + bytes(size) + tail,
        head + tail,
        head + rng.bytes(size) + data[start:],
        head,
    ][seed % 6]


def corruption_outcomes(data: bytes, seeds: Iterable[int]) -> Counter[str]:
    original, outcomes = contents(load(io.BytesIO(data))), Counter[str]()
    for seed in seeds:
        try:
            outcomes["unchanged" if contents(load(io.BytesIO(corrupt(data, seed)))) == original else "WRONG"] += 1
        except CheckpointError:
            outcomes["refused"] += 1
    return outcomes


def kill_outcomes(model: MADDPG, path: Path, n_kills: int) -> Counter[str]:
    """A forked child saves in a loop, and gets SIGKILL after a random time of up to three saves."""

    def save_forever() -> None:
        while True:
            model.save(path, include=["replay_buffer"])

    started = time.perf_counter()
    model.save(path, include=["replay_buffer"])
    delays = np.random.default_rng(0).uniform(0.5, 3, n_kills) * (time.perf_counter() - started)
    original, outcomes = contents(model), Counter[str]()
    for delay in delays:
        child = multiprocessing.get_context("fork").Process(target=save_forever)
        child.start()
        time.sleep(delay)
        child.kill()
        child.join()
        outcomes["whole" if contents(load(path)) == original else "WRONG"] += 1
        outcomes["caught while writing"] += any(path.parent.glob(f".*.{child.pid}.*.partial"))
    return outcomes


def memory_curve(buffer_size: int, n_steps: int) -> tuple[float, list[float]]:
    """The buffer's stated size, and resident MB: before it fills, once it is full, and at each further quarter."""
    th.set_num_threads(1)
    model, process = spread_model(buffer_size), psutil.Process(os.getpid())
    sizes = []
    for steps in [2000, buffer_size, *([n_steps // 4] * 4 if n_steps else [])]:
        model.learn(steps, reset_num_timesteps=False, log_interval=None)
        sizes.append(round(process.memory_info().rss / 1e6, 1))
    assert model.replay_buffer is not None
    return model.replay_buffer.n_bytes / 1e6, sizes


def main() -> None:
    th.set_num_threads(1)
    model = spread_model(20_000).learn(20_000)
    with tempfile.TemporaryDirectory() as folder:
        print("50 kills:", dict(kill_outcomes(model, Path(folder, "model.zip"), 50)))
    spread_model(1200).learn(1200).save(file := io.BytesIO(), include=["replay_buffer"])
    started = time.perf_counter()
    print("500 corruptions:", dict(corruption_outcomes(file.getvalue(), range(500))), end=" ")
    print(f"in {time.perf_counter() - started:.0f} s")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for buffer_size, n_steps in ((50_000, 1_000_000), (500_000, 0)):
            stated, sizes = pool.submit(memory_curve, buffer_size, n_steps).result()
            print(f"buffer of {buffer_size:,} ({stated:.1f} MB stated): resident MB {sizes}")


if __name__ == "__main__":
    main()
