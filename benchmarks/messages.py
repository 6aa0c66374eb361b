"""Teams that exchange messages: on a game that needs them, at the traffic junction, and as their number grows.

python -m benchmarks.messages secret-qmix
python -m benchmarks.messages junction-medium
python -m benchmarks.messages scaling --seeds 0
"""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from benchmarks.agents import round_of_updates
from benchmarks.runner import FOLDER, Result, main, tuned_model
from benchmarks.speed import timer
from sb3_marl import IDQN, IPPO, evaluate_agents, losing_messages, make_vec_env, message_attention, zoo
from sb3_marl.algorithms import find_algorithm
from sb3_marl.envs.viewer import write_gif
from sb3_marl.tasks import BatchedTask, Role
from sb3_marl.tasks.traffic_junction import TrafficJunction
from sb3_marl.zoo.catalogue import tuned_settings

JUNCTION = "batched/traffic_junction"
#: The tuned settings are for the medium level. The easy one needs fewer steps.
EASY_STEPS = 400_000
LOSS_RATE = 0.2
#: A second round gives a lost message another chance. At the tuned learning rate, a team with losses may stop all cars.
LOSSY_OPTIONS = {"message_loss": LOSS_RATE, "message_rounds": 2}
LOSSY_CHANGES = {"easy": {"n_timesteps": 600_000, "learning_rate": "lin_2e-3"}, "medium": {"learning_rate": "lin_3e-3"}}
N_EPISODES = 2000


def first_scoring_seed(seed: int) -> int:
    """Seeds from 100 on are for tuning, and are scored on other episodes."""
    return 10_000 if seed < 100 else 5000


class Secrets(BatchedTask):
    """Three agents each see a sign, and earn 1 for naming the next agent's. Without messages, the best is 0.5."""

    def __init__(self, n_envs: int, continuous: bool) -> None:
        line = spaces.Box(-1.0, 1.0, (1,))
        super().__init__(n_envs, {"agent": Role(3, line, line if continuous else spaces.Discrete(2))}, 1)
        self.is_positive = np.zeros((n_envs, 3), bool)

    def restart(self, copies: np.ndarray) -> None:
        self.is_positive[copies] = self.rng.random((len(copies), 3)) < 0.5

    def observe(self) -> dict[str, np.ndarray]:
        return {"agent": np.where(self.is_positive, 1.0, -1.0)[..., None]}

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"agent": (actions["agent"].reshape(-1, 3) > 0) == np.roll(self.is_positive, -1, axis=1)}

    def terminated(self) -> dict[str, np.ndarray]:
        return {"agent": np.ones((self.num_envs, 1), bool)}


def secret(algo: str, continuous: bool, seed: int) -> Result:
    model = find_algorithm(algo)(
        "MlpPolicy", Secrets(8, continuous), policy_kwargs={"message_size": 8}, seed=seed, device="cpu"
    )
    model.learn(4000 if model.is_off_policy else 20_000, log_interval=None)
    score = partial(evaluate_agents, model, Secrets(N_EPISODES, continuous), N_EPISODES, seed=first_scoring_seed(seed))
    with losing_messages():
        muted = score().mean
    return {"right": score().mean, "muted": muted}


def junction(level: str, variant: str, seed: int) -> Result:
    """:param variant: ``""``, ``"silent"`` without messages, or ``"lossy"`` to lose some in training."""
    options = tuned_settings("ippo", JUNCTION)["policy_kwargs"]
    options |= {"": {}, "silent": {"message_size": None}, "lossy": LOSSY_OPTIONS}[variant]
    changes: dict[str, Any] = {"n_timesteps": EASY_STEPS} if level == "easy" else {}
    if variant == "lossy":
        changes |= LOSSY_CHANGES[level]
    model, n_steps = tuned_model("ippo", JUNCTION, seed, env_kwargs={"level": level}, policy_kwargs=options, **changes)
    model.learn(n_steps, log_interval=None)

    result = {}
    rates = {"": 0.0} if variant == "silent" else {"": 0.0, " with losses": LOSS_RATE, " when muted": 1.0}
    for name, rate in rates.items():
        env = make_vec_env(JUNCTION, 500, env_kwargs={"level": level})
        with losing_messages(rate):
            scores = evaluate_agents(model, env, N_EPISODES, seed=first_scoring_seed(seed))
        result[f"successes{name}"] = scores.success_rate
        result[f"cars through{name}"] = sum(scores.infos["passed"].values()).mean()
    return result


class Ring(BatchedTask):
    """Noise, for agents that each hear the four before them and the four after."""

    def __init__(self, n_envs: int, n_agents: int) -> None:
        observed = spaces.Dict(own=spaces.Box(-np.inf, np.inf, (18,)), neighbors=spaces.MultiBinary(n_agents))
        super().__init__(n_envs, {"agent": Role(n_agents, observed, spaces.Discrete(5))}, 25)
        offsets = (np.arange(n_agents)[:, None] - np.arange(n_agents)) % n_agents
        is_near = (offsets > 0) & (np.minimum(offsets, n_agents - offsets) <= 4)
        self._neighbors = np.broadcast_to(is_near, (n_envs, n_agents, n_agents))

    def restart(self, copies: np.ndarray) -> None:
        """It has no state."""

    def observe(self) -> dict[str, Any]:
        own = self.rng.normal(size=(*self._neighbors.shape[:2], 18))
        return {"agent": {"own": own, "neighbors": self._neighbors}}

    def advance(self, actions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"agent": self.rng.normal(size=self._neighbors.shape[:2])}


def scaling(seed: int) -> Result:
    """How many times as long updates and their sampling take for ten times the agents. Run it on a quiet machine."""
    settings = {"policy_groups": "shared", "policy_kwargs": {"message_size": 16}, "seed": seed, "device": "cpu"}

    def updates_of(algorithm: type, n_agents: int) -> Any:
        if algorithm is IPPO:
            return round_of_updates(IPPO("MlpPolicy", Ring(8, n_agents), n_steps=32, batch_size=64, **settings))
        model = IDQN("MlpPolicy", Ring(8, n_agents), buffer_size=128, learning_starts=64, **settings).learn(72)
        return partial(model.train, 4, 64)

    result = {}
    for algorithm in (IPPO, IDQN):
        for n_agents in (10, 30, 100):
            few, many = (timer(updates_of(algorithm, n), 1) for n in (n_agents, 10 * n_agents))
            result[f"{algorithm.__name__} from {n_agents}"] = np.median([many() / few() for _ in range(5)])
    return result


def film() -> None:
    """An episode of the zoo's team, with who listens to whom."""
    team = zoo.load("ippo", "traffic_junction")
    task = TrafficJunction(1, **zoo.describe("ippo", "traffic_junction")["env_kwargs"])
    task.seed(10_000)
    observation = task.reset()
    frames = []
    for _ in range(task.max_cycles):
        attention = np.array([list(row.values()) for row in message_attention(team, observation).values()])
        frames.append(Image.fromarray(task.draw(0, attention[..., 0])))
        observation, *_ = task.step(team.predict(observation, deterministic=True)[0])
    write_gif(FOLDER / "junction.gif", frames, task.frames_per_second)
    print(f"Wrote {FOLDER / 'junction.gif'}")


BENCHMARKS = {
    **{f"secret-{algo}": partial(secret, algo, True) for algo in ("maddpg", "masac")},
    **{f"secret-{algo}": partial(secret, algo, False) for algo in ("idqn", "qmix", "mappo", "happo")},
    **{
        f"junction-{level}-{variant}".rstrip("-"): partial(junction, level, variant)
        for level in ("easy", "medium")
        for variant in ("", "silent", "lossy")
    },
    "scaling": scaling,
}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, n_seeds=3, draw_all=film)
