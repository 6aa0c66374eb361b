"""The spread score against CPU seconds, in a long run: ``python -m benchmarks.curve [--seeds 0 1 2]``.

Each seed's points go to ``logs/curves``, and all that are there are drawn. ``--seeds`` without a seed only draws.
"""

import argparse
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.learning import FIRST_SCORING_SEED, SPREAD, Mpe2Clock, score
from sb3_marl import IPPO, evaluate_agents, make_vec_env
from sb3_marl.utils.yaml_reader import read_yaml
from sb3_marl.zoo.settings import algorithm_arguments

SETTINGS = read_yaml(Path(__file__).with_name("spread-long.yml"))
#: Each seed is charged with the time that Python and the imports have taken.
START_UP_SECONDS = time.process_time()
N_POINTS = 40


class Points(BaseCallback):
    """Scores on the batched twin of mpe2, from the same seeds, and times mpe2. Neither counts as training."""

    def __init__(self) -> None:
        super().__init__()
        self.env = make_vec_env("batched/simple_spread", 200, env_kwargs=SPREAD[1])
        self.clock = Mpe2Clock()
        self.points: list[tuple[float, float]] = []
        self._seconds = START_UP_SECONDS
        self._resumed = time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps * N_POINTS >= len(self.points) * SETTINGS["n_timesteps"]:
            self._add_point()
        return True

    def _on_training_end(self) -> None:
        self._add_point()

    def _add_point(self) -> None:
        self._seconds += time.process_time() - self._resumed
        self.points.append((self._seconds, evaluate_agents(self.model, self.env, 200, seed=FIRST_SCORING_SEED).mean))
        self.clock.seconds_per_step()
        self._resumed = time.process_time()


def run(seed: int, folder: Path) -> None:
    record = Points()
    env = make_vec_env("batched/simple_spread", SETTINGS["n_envs"], env_kwargs=SPREAD[1])
    model = IPPO("MlpPolicy", env, seed=seed, device="cpu", **algorithm_arguments(SETTINGS))
    model.learn(SETTINGS["n_timesteps"], record, log_interval=None)
    (folder / f"{seed}.json").write_text(json.dumps(record.points))
    seconds = record.points[-1][0]
    # Here the timings are evenly spaced in work, and not in time.
    allowance = 200_000 * float(np.mean(record.clock.timings))
    print(
        f"seed {seed}: {score(model, SPREAD, 200):.2f} on mpe2 after {seconds:.0f} s of CPU, "
        f"{seconds / allowance:.2f} times mpe2's {allowance:.0f} s",
        flush=True,
    )


def draw(folder: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for path in sorted(folder.glob("*.json")):
        axes.plot(*np.transpose(json.loads(path.read_text())), label=f"seed {path.stem}")
    axes.set(xlabel="CPU seconds", ylabel="spread score", ylim=(-12, -5), title="IPPO on simple_spread, one core")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(folder / "spread-curve.png", dpi=110)
    print(f"Wrote {folder / 'spread-curve.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    seeds, folder = parser.parse_args().seeds, Path("logs/curves")
    th.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        run(seed, folder)
    draw(folder)


if __name__ == "__main__":
    main()
