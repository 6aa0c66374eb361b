"""Slow hunters against quick prey, among obstacles: tag and world-comm."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from sb3_marl.tasks.mpe.base import FULL_OBSERVABILITY, Cast, CommonArguments, ParticleTask, Scene
from sb3_marl.tasks.particles import Body
from sb3_marl.utils.validation import check_count, check_flag

_HUNTER = Body(0.075, (0.85, 0.35, 0.35), movable=True, collides=True, acceleration=3.0, max_speed=1.0)
_PREY = Body(0.05, (0.35, 0.85, 0.35), movable=True, collides=True, acceleration=4.0, max_speed=1.3)
_OBSTACLE = Body(radius=0.2, collides=True)
_LANDMARK_HALF_RANGE = 0.9


def _boundary_penalty(position: np.ndarray) -> np.ndarray:
    """Return the cost that keeps prey from running off the screen."""
    far = np.abs(position)
    outside = np.exp(np.minimum(2 * far - 2, np.log(10)))
    return np.asarray(np.where(far < 1, np.maximum(far - 0.9, 0) * 10, outside).sum(axis=-1))


class _Chase(ParticleTask):
    """Everyone observes the velocities of the prey, whose role is ``"agent"``."""

    def prepare(self) -> None:
        #: For each role and each of its agents, the indices of the prey other than itself.
        self._watched = {
            name: np.array([others[others >= self.of["agent"].start] for others in self.others[bodies]])
            for name, bodies in self.of.items()
        }


class Tag(_Chase):
    """Predator-prey: all adversaries are rewarded whenever one of them touches an agent."""

    lacks = {"curriculum": False, **FULL_OBSERVABILITY}

    def __init__(
        self,
        n_envs: int,
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        terminate_on_success: bool = False,
        **common: Unpack[CommonArguments],
    ) -> None:
        n_prey = check_count("num_good", num_good)
        n_hunters = check_count("num_adversaries", num_adversaries)
        obstacles = [_OBSTACLE] * check_count("num_obstacles", num_obstacles, 0)
        check_flag("terminate_on_success", terminate_on_success)
        self.terminate_on_success = terminate_on_success
        size = 2 * (1 + len(obstacles) + n_hunters + 2 * n_prey)
        casts = {"adversary": Cast(n_hunters, _HUNTER, size), "agent": Cast(n_prey, _PREY, size - 2)}
        super().__init__(n_envs, casts, obstacles, **common)

    def restart(self, copies: np.ndarray) -> None:
        self.scatter(copies, _LANDMARK_HALF_RANGE)

    def vectors(self) -> dict[str, np.ndarray]:
        observations = {name: self.surroundings(name) for name in self.of}
        for name, vectors in observations.items():
            prey_velocities = self.features(self.velocity.take(self._watched[name], axis=1))
            vectors[..., vectors.shape[2] - prey_velocities.shape[2] :] = prey_velocities
        return observations

    def entities(self) -> dict[str, Scene]:
        return {
            name: self.scene(bodies, [self.velocity[:, bodies], self.position[:, bodies]], watched=self.of["agent"])
            for name, bodies in self.of.items()
        }

    def rewards(self) -> dict[str, np.ndarray]:
        touches = self._touches()
        return {
            "adversary": 10.0 * touches.sum(axis=1, keepdims=True),
            "agent": -10.0 * touches - _boundary_penalty(self.position[:, self.of["agent"]]),
        }

    def terminated(self) -> dict[str, np.ndarray]:
        if not self.terminate_on_success:
            return {}
        return dict.fromkeys(self.casts, np.asarray(self._touches().all(axis=1, keepdims=True)))

    def _touches(self) -> np.ndarray:
        """Count how many hunters touch each prey."""
        return self.touching(self.of["agent"], self.of["adversary"]).sum(axis=2)


class WorldComm(_Chase):
    """Tag with food, and with forests that hide those inside from all but the hunters' leader, who speaks."""

    lacks = FULL_OBSERVABILITY
    n_words = 4

    def __init__(
        self,
        n_envs: int,
        *,
        num_good: int = 2,
        num_adversaries: int = 4,
        num_obstacles: int = 1,
        num_food: int = 2,
        num_forests: int = 2,
        **common: Unpack[CommonArguments],
    ) -> None:
        n_prey = check_count("num_good", num_good)
        n_hunters = check_count("num_adversaries", num_adversaries)
        obstacles = [_OBSTACLE] * check_count("num_obstacles", num_obstacles, 0)
        food = [Body(0.03, (0.15, 0.15, 0.65))] * check_count("num_food", num_food)
        forests = [Body(0.3, (0.6, 0.9, 0.6))] * check_count("num_forests", num_forests, 0)
        landmarks = obstacles + food + forests
        size = 2 * (1 + len(landmarks) + n_hunters + 2 * n_prey) + len(forests)
        casts = {
            "leadadversary": Cast(1, replace(_HUNTER, color=(0.65, 0.15, 0.15)), size + 4, speaks=True),
            "adversary": Cast(n_hunters - 1, _HUNTER, size + 4),
            "agent": Cast(n_prey, replace(_PREY, radius=0.045), size - 2),
        }
        self._hunters = slice(0, n_hunters)
        first_food = n_hunters + n_prey + len(obstacles)
        self._food = slice(first_food, first_food + len(food))
        self._forests = slice(self._food.stop, self._food.stop + len(forests))
        super().__init__(n_envs, {name: cast for name, cast in casts.items() if cast.count}, landmarks, **common)

    def restart(self, copies: np.ndarray) -> None:
        self.scatter(copies, _LANDMARK_HALF_RANGE)
        # mpe2 places these a second time. Doing the same gives the same starts for the same seeds.
        self.place(copies, slice(self._food.start, self._forests.stop), _LANDMARK_HALF_RANGE)

    def vectors(self) -> dict[str, np.ndarray]:
        in_forest, sees = self._sight()
        observations = {}
        for name, bodies in self.of.items():
            observers = np.arange(bodies.start, bodies.stop)[:, None]
            watched = self._watched[name]
            # Hidden agents read as zeros.
            others = np.where(sees[:, observers, self.others[bodies], None], self.offsets_to_others(bodies), 0.0)
            prey_velocities = np.where(sees[:, observers, watched, None], self.velocity.take(watched, axis=1), 0.0)
            forests = np.where(in_forest[:, bodies], 1.0, -1.0)
            parts = [self.velocity[:, bodies], self.position[:, bodies], self.offsets(bodies, self.landmarks), others]
            if name == "agent":
                parts += [forests, prey_velocities]
            else:
                parts += [prey_velocities, forests, self._heard_by(name)]
            observations[name] = self.features(*parts)
        return observations

    def entities(self) -> dict[str, Scene]:
        in_forest, sees = self._sight()
        scenes = {}
        for name, bodies in self.of.items():
            own = [self.velocity[:, bodies], self.position[:, bodies], in_forest[:, bodies]]
            if name != "agent":
                own.append(self._heard_by(name))
            observers = np.arange(bodies.start, bodies.stop)[:, None]
            scenes[name] = self.scene(bodies, own, watched=self.of["agent"])
            scenes[name]["others_mask"] = sees[:, observers, self.others[bodies]]
        return scenes

    def _heard_by(self, role: str) -> np.ndarray:
        """Return the leader's words, once for each agent of ``role``."""
        return self.speech[:, self.of["leadadversary"]].repeat(self.casts[role].count, axis=1)

    def _sight(self) -> tuple[np.ndarray, np.ndarray]:
        """Return which forests each agent is in, and which agents it sees."""
        in_forest = self.touching(self.agents, self._forests)
        in_the_open = in_forest.sum(axis=2) == 0
        share_a_forest = in_forest @ in_forest.mT
        sees = share_a_forest | (in_the_open[:, :, None] & in_the_open[:, None])
        sees[:, self.of["leadadversary"]] = True
        return in_forest, sees

    def rewards(self) -> dict[str, np.ndarray]:
        prey = self.of["agent"]
        touches = self.touching(prey, self._hunters).sum(axis=2)
        rewards = np.empty((self.num_envs, self.n_agents))
        nearest_prey = self.distances(self._hunters, prey).min(axis=2)
        rewards[:, self._hunters] = 5.0 * touches.sum(axis=1, keepdims=True) - 0.1 * nearest_prey
        nearest_food = self.distances(prey, self._food).min(axis=2)
        # The original rewards prey for being far from food. mpe2 has corrected that sign.
        food_distance_weight = 0.05 if self.is_original else -0.05
        feeding = 2.0 * self.touching(prey, self._food).sum(axis=2) + food_distance_weight * nearest_food
        rewards[:, prey] = feeding - 5.0 * touches - 2.0 * _boundary_penalty(self.position[:, prey])
        return {name: rewards[:, bodies] for name, bodies in self.of.items()}
