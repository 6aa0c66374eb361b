"""Our speed as ratios: ``python -m benchmarks.speed [PART ...]``, for all parts or those named in ``main``.

The first run installs JaxMARL, AgileRL and BenchMARL, each in an environment of its own. Run it on a quiet Linux
machine. The sides take turns, and each figure is a median over the turns.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import stable_baselines3
import supersuit
import torch as th
from gymnasium import Env, spaces
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.contenders import N_UPDATES, Work, ask, seconds_per_unit
from benchmarks.contenders.with_any_release import family_update
from benchmarks.learning import SPREAD, Mpe2Clock
from sb3_marl import MADDPG, MAPPO, make_vec_env
from sb3_marl.buffers import PrioritizedReplayBuffer, ReplayBuffer
from sb3_marl.envs.make import make_env
from sb3_marl.utils.validation import check_choice

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))
PEERS = {"agilerl": ["agilerl", "peft", "mpe2"], "benchmarl": ["benchmarl", "vmas", "mpe2"], "jaxmarl": ["jaxmarl"]}
EVERYONE = ["sb3_marl", "agilerl", "benchmarl"]
MATCHES = {
    "update, 3 agents, batch 256": (["update", 3, 256], EVERYONE),
    "update, 3 agents, batch 1024": (["update", 3, 1024], EVERYONE),
    "update, 10 agents, batch 256": (["update", 10, 256], EVERYONE),
    "training step, mpe2, 10 copies": (["train", "mpe2", 10], EVERYONE),
    "training step, ours against VMAS, 100 copies": (["train", "batched", 100], ["sb3_marl", "benchmarl"]),
    "training step, both on VMAS, 100 copies": (["train", "vmas", 100], ["sb3_marl", "benchmarl"]),
}


def compare(title: str, timers: Mapping[str, Callable[[], float]], turns: int = 7) -> None:
    """Print each side's time, and how many times as long as the first the quickest of the others takes."""
    times = np.array([[timer() for timer in timers.values()] for _ in range(turns)])
    medians = np.median(times, axis=0)
    ratios = times[:, 1 + medians[1:].argmin()] / times[:, 0]
    sides = ", ".join(f"{name} {seconds * 1e3:.3g} ms" for name, seconds in zip(timers, medians, strict=True))
    print(f"{title}: {statistics.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f}); {sides}", flush=True)


def timer(action: Callable[[], object], repeats: int, units: int = 1) -> Callable[[], float]:
    def work() -> int:
        for _ in range(repeats):
            action()
        return repeats * units

    action()
    return partial(seconds_per_unit, work)


def python_of(contender: str) -> str:
    if contender not in PEERS:
        return sys.executable
    folder = HERE / ".peers" / contender
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pins = ["--constraint", HERE / "contenders" / "constraints.txt"]
        subprocess.run([folder / "bin" / "pip", "install", "-q", "--no-compile", *pins, *PEERS[contender]], check=True)
        (folder / "installed").touch()
    return str(folder / "bin" / "python")


@contextmanager
def contenders(names: list[str]) -> Iterator[dict[str, subprocess.Popen]]:
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": HERE.parent}
    options["env"] = os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "PYTHONWARNINGS": "ignore"}
    commands = {name: [python_of(name), "-m", f"benchmarks.contenders.with_{name}"] for name in names}
    with ExitStack() as stack:
        yield {name: stack.enter_context(subprocess.Popen(command, **options)) for name, command in commands.items()}


def peers() -> None:
    with contenders(EVERYONE) as processes:
        for name in EVERYONE:  # Nobody is timed while another is still starting.
            ask(processes[name], ["update", 3, 256])
        for title, (job, names) in MATCHES.items():
            compare(title, {name: partial(ask, processes[name], job) for name in names})


def jaxmarl() -> None:
    with contenders(["sb3_marl", "jaxmarl"]) as processes:
        for n_envs, n_steps in ((128, 32), (16, 128)):
            job = ["ippo", n_envs, n_steps]
            theirs = {"jaxmarl": partial(ask, processes["jaxmarl"], job)}
            for mode, compile in (("compiled", True), ("plain", False)):
                ours = {"sb3_marl": partial(ask, processes["sb3_marl"], [*job, compile])}
                compare(f"training step, IPPO, {n_envs} copies, {mode}", ours | theirs, turns=11)


def compiling() -> None:
    updates = [("maddpg", 256), ("maddpg", 1024), ("masac", 256), ("qmix", 256), ("entities", 256)]
    for name, batch_size in updates:
        sides = {"compiled": family_update(name, batch_size, True), "plain": family_update(name, batch_size, False)}
        timers = {mode: timer(work, 1, 2 * N_UPDATES) for mode, work in sides.items()}
        compare(f"update, {name}, batch {batch_size}", timers, turns=11)


def stepper(env: VecEnv, repeats: int) -> Callable[[], float]:
    env.seed(0)
    env.reset()
    # All sides get the same actions, since what a walker does decides what its physics costs.
    env.action_space.seed(0)
    rng = np.random.default_rng(0)
    actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
    return timer(lambda: env.step(rng.permutation(actions)), repeats, env.num_envs)


def stepping() -> None:
    batched = make_vec_env("batched/simple_spread", 256, env_kwargs=SPREAD[1])
    compare("env step, 256 copies", {"batched": stepper(batched, 100), "mpe2": Mpe2Clock().seconds_per_step})


class LikeSpread(Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (18,)), spaces.Box(0, 1, (5,))


def predict() -> None:
    env = make_env(*SPREAD)
    ours = MADDPG("MlpPolicy", env, device="cpu")
    theirs = stable_baselines3.DDPG("MlpPolicy", LikeSpread(), policy_kwargs={"net_arch": [64, 64]}, device="cpu")
    observations = env.reset(seed=0)[0]
    batch = np.stack(list(observations.values()))
    sides = {"sb3_marl": partial(ours.predict, observations), "SB3": partial(theirs.predict, batch)}
    compare("predict, 3 agents", {name: timer(partial(call, deterministic=True), 500) for name, call in sides.items()})


def peak_bytes(work: Work) -> int:
    """The most that torch holds at once during ``work``, beyond what it held before."""
    with th.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


def scaling() -> None:
    for groups in ("shared", "independent"):
        updates = {}
        for n_pixels in (4, 49):
            env = make_vec_env("batched/learning_rates", 4, env_kwargs={"n_pixels": n_pixels})
            settings = {"policy_groups": groups, "policy_kwargs": {"pooled_critic": True}, "buffer_size": 200}
            model = MADDPG("MlpPolicy", env, device="cpu", **settings).learn(200)
            updates[f"{len(model.agents)} agents"] = partial(model.train, 1, 256)
        compare(f"pooled update, {groups}, batch 256", {name: timer(call, 1) for name, call in updates.items()})
        few, many = map(peak_bytes, updates.values())
        print(f"  peak memory: {many / few:.2f}x; {few / 1e6:.0f} MB, {many / 1e6:.0f} MB")


def prioritized() -> None:
    updates = {}
    for buffer in (ReplayBuffer, PrioritizedReplayBuffer):
        env = make_vec_env("batched/simple_spread", 2000, env_kwargs=SPREAD[1])
        model = MADDPG("MlpPolicy", env, gradient_steps=0, replay_buffer_class=buffer, device="cpu")
        updates[buffer.__name__] = timer(partial(model.learn(1_000_000, log_interval=None).train, 10, 256), 3, 10)
    compare("update, a million steps stored", updates, turns=15)


def ppo() -> None:
    """Rollouts of 2,048 joint steps, and ten epochs in minibatches of 256 joint steps."""
    for n_worlds in (8, 64):
        shared = {"n_steps": 2048 // n_worlds, "n_epochs": 10, "device": "cpu"}
        shared["policy_kwargs"] = {"net_arch": [64, 64], "activation_fn": th.nn.ReLU}
        batched = make_vec_env("batched/simple_spread", n_worlds)
        ours = MAPPO("MlpPolicy", batched, batch_size=256, policy_groups="shared", **shared)
        one_per_agent = supersuit.pettingzoo_env_to_vec_env_v1(make_env(SPREAD[0]))
        env = supersuit.concat_vec_envs_v1(one_per_agent, n_worlds, num_cpus=0, base_class="stable_baselines3")
        theirs = stable_baselines3.PPO("MlpPolicy", env, batch_size=3 * 256, **shared)
        rollouts = {"MAPPO": partial(ours.learn, 2048), "SB3's PPO": partial(theirs.learn, 3 * 2048)}
        timers = {name: timer(call, 1, 2048) for name, call in rollouts.items()}
        compare(f"training step, PPO, {n_worlds} worlds", timers, turns=5)


def main() -> None:
    parts = {part.__name__: part for part in (jaxmarl, peers, compiling, stepping, predict, scaling, prioritized, ppo)}
    th.set_num_threads(1)
    for name in sys.argv[1:] or parts:
        check_choice("The benchmark", name, parts)
        os.sched_setaffinity(0, CORES[:1])
        parts[name]()


if __name__ == "__main__":
    main()
