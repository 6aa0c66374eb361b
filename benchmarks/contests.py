"""Self-play on board and card games, a league against plain training, mixed teams, and a league's memory.

Usage: python -m benchmarks.contests NAME [--seeds 0 1 2]
"""

import gc
import time
from functools import cache
from typing import Any

import numpy as np
import psutil

from benchmarks import runner
from benchmarks.board_games import exploitability, losing_lines, points_against_search
from benchmarks.runner import Result
from sb3_marl import IPPO, League, evaluate_agents, make_vec_env
from sb3_marl.experiments.runs import Options, Run, new_model
from sb3_marl.experiments.scores import FIRST_SCORING_SEED
from sb3_marl.zoo.catalogue import tuned_settings

TAG = "batched/simple_tag"
TAG_EPISODES = 1000
#: The runs of these seeds give the prey that no scored run has met.
UNSEEN_SEEDS = (1000, 1001)


def train(algo: str, env: str, seed: int, settings: dict[str, Any]) -> tuple[Any, Result]:
    """The model that ``sb3-marl train`` would give, and the time that it took."""
    run = Run(algo, env, seed, settings)
    started = time.process_time()
    model = new_model(run, run.make_env(), Options("cpu")).learn(run.n_timesteps, log_interval=None)
    return model, {"training CPU seconds": time.process_time() - started}


def tuned_league(name: str, env: str, seed: int) -> tuple[League, Result]:
    """The league is kept beside its results."""
    league, timing = train("league", env, seed, tuned_settings("league", env))
    league.save(runner.FOLDER / name / str(seed))
    return league, timing


def tictactoe(seed: int) -> Result:
    league, timing = tuned_league("tictactoe", "batched/tictactoe", seed)
    return {"losing lines": losing_lines(league), **timing}


def kuhn(seed: int) -> Result:
    """The league's defaults."""
    league, timing = train("league", "openspiel/kuhn_poker", seed, {"n_timesteps": 6_000_000, "n_envs": 1024})
    return {"exploitability": exploitability(league, "kuhn_poker"), **timing}


def leduc(seed: int) -> Result:
    league, timing = tuned_league("leduc", "openspiel/leduc_poker", seed)
    return {"exploitability": exploitability(league, "leduc_poker"), **timing}


def connect_four(seed: int) -> Result:
    league, timing = tuned_league("connect_four", "batched/connect_four", seed)
    points = {f"points against {n} simulations": points_against_search(league, n) for n in (100, 1000)}
    return points | timing


def tag_returns(predators: Any, prey: Any, env: Any) -> tuple[float, float]:
    """The return of a predator, and that of the prey. Actions are sampled."""
    players = {"adversary_*": predators, "agent_*": prey}
    returns = evaluate_agents(players, env, TAG_EPISODES, deterministic=False, seed=FIRST_SCORING_SEED).returns
    return float(returns["adversary_0"].mean()), float(returns["agent_0"].mean())


@cache
def tag_models(seed: int) -> dict[str, Any]:
    """A league, and MAPPO alone with the same settings and steps."""
    settings = tuned_settings("league", TAG)
    plain = {
        key: value for key, value in settings.items() if key not in ("algorithm", "self_play", "snapshot_interval")
    }
    return {"league": train("league", TAG, seed, settings)[0], "plain": train("mappo", TAG, seed, plain)[0]}


def unseen_prey(seed: int) -> Result:
    """Half of the prey come from leagues, and half from plain training."""
    env = make_vec_env(TAG, TAG_EPISODES)
    result = {}
    for name, predators in tag_models(seed).items():
        by_origin = {
            origin: np.mean([tag_returns(predators, tag_models(other)[origin], env)[0] for other in UNSEEN_SEEDS])
            for origin in ("league", "plain")
        }
        result[name] = float(np.mean(list(by_origin.values())))
        result |= {f"{name} against {origin} prey": float(value) for origin, value in by_origin.items()}
    return result


def mixed_teams(seed: int) -> Result:
    """MADDPG's predators and IPPO's prey learn in one call. Each then meets a side that acts at random."""
    settings = tuned_settings("mixed", TAG)
    teams, timing = train("mixed", TAG, seed, settings)
    env = make_vec_env(TAG, TAG_EPISODES, env_kwargs=settings["env_kwargs"])
    random_predators, random_prey = tag_returns("random", "random", env)
    return {
        "MADDPG's predators": tag_returns(teams, "random", env)[0],
        "random predators": random_predators,
        "IPPO's prey": tag_returns("random", teams, env)[1],
        "random prey": random_prey,
        **timing,
    }


def memory(seed: int) -> Result:
    """The process's memory after 100 snapshots, when the pool has long been full, and after 1,000."""
    interval = 256
    env = make_vec_env("batched/connect_four", 64)
    league = League(IPPO, env, seed=seed, device="cpu", snapshot_interval=interval, n_epochs=1)
    result = {}
    for n_snapshots in (100, 1000):
        league.learn(n_snapshots * interval - league.num_timesteps, log_interval=None, reset_num_timesteps=False)
        gc.collect()
        result[f"MB after {n_snapshots} snapshots"] = psutil.Process().memory_info().rss / 1e6
    return result


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (tictactoe, kuhn, leduc, connect_four, unseen_prey, mixed_teams, memory)
}

if __name__ == "__main__":
    runner.main(__doc__, BENCHMARKS, n_seeds=3)
