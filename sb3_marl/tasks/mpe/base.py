"""What mpe2's tasks have in common: how agents move and speak, and how they are drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypedDict

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.batched import BatchedTask, Role
from sb3_marl.tasks.drawing import draw_discs
from sb3_marl.tasks.mpe import geometry
from sb3_marl.tasks.particles import MOVES, Body, Physics, lengths
from sb3_marl.utils.validation import check_choice, check_count, check_flag, check_keys, check_number, keyword_defaults

#: mpe2's arguments for partial observability, with the defaults that switch it off.
FULL_OBSERVABILITY = {
    "num_agent_neighbors": None,
    "num_landmark_neighbors": None,
    "radius": None,
    "knn_mode": "compact",
}

#: One role's entity observations, each ``[envs, agents, ...]``.
Scene = dict[str, np.ndarray]

#: mpe2's default weight of an agent's own reward, against that of the team.
LOCAL_RATIO = 0.5

_N_MOVES = len(MOVES)


class CommonArguments(TypedDict, total=False):
    """The arguments that every task takes, and passes on to ``ParticleTask``."""

    max_cycles: int
    continuous_actions: bool
    render_mode: str | None
    dynamic_rescaling: bool
    entity_observations: bool
    physics: str


@dataclass(frozen=True)
class Cast:
    """The agents of one role."""

    count: int
    body: Body
    observation_size: int
    speaks: bool = False


class ParticleTask(BatchedTask):
    """The base of the particle tasks. Bodies are ordered as in mpe2: the agents role by role, then the landmarks.

    A task writes ``restart``, ``vectors``, ``entities`` and ``rewards``, and passes on the arguments that all take.
    """

    #: mpe2's arguments that this task lacks. They are accepted at mpe2's default only.
    lacks: ClassVar[Mapping[str, object]] = {}
    #: The width of what an agent says.
    n_words: ClassVar[int] = 2
    #: How many landmarks are drawn as goals in each episode.
    n_goals: ClassVar[int] = 0

    def __init__(
        self,
        n_envs: int,
        casts: Mapping[str, Cast],
        landmarks: Sequence[Body],
        /,
        *,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        render_mode: str | None = None,
        dynamic_rescaling: bool = True,
        entity_observations: bool = False,
        physics: str = "mpe2",
        **unknown: object,
    ) -> None:
        self._refuse(unknown)
        check_flag("continuous_actions", continuous_actions)
        check_flag("entity_observations", entity_observations)
        check_choice("physics", physics, ("mpe2", "original"))
        self.num_envs = check_count("n_envs", n_envs)
        self.casts = casts
        self.continuous_actions = continuous_actions
        self.dynamic_rescaling = dynamic_rescaling
        self.entity_observations = entity_observations
        #: Whether motion and rewards are those of openai/multiagent-particle-envs, and not mpe2's.
        self.is_original = physics == "original"

        bodies = [cast.body for cast in casts.values() for _ in range(cast.count)] + list(landmarks)
        self.n_agents = len(bodies) - len(landmarks)
        # These slices pick from the axis of bodies.
        self.agents = slice(0, self.n_agents)
        self.landmarks = slice(self.n_agents, len(bodies))
        starts = np.cumsum([0] + [cast.count for cast in casts.values()]).tolist()
        #: Each role's place among the bodies.
        self.of = {name: slice(starts[i], starts[i + 1]) for i, name in enumerate(casts)}
        self.physics = Physics(bodies, accelerate_first=self.is_original)
        self.position = np.zeros((self.num_envs, len(bodies), 2))
        self.velocity = np.zeros_like(self.position)
        self.speech = np.zeros((self.num_envs, self.n_agents, self.n_words))
        self.color = np.tile([body.color for body in bodies], (self.num_envs, 1, 1))
        #: Each env's goals, as indices among the landmarks.
        self.goals = np.zeros((self.num_envs, self.n_goals), np.int64)
        everyone = np.arange(self.n_agents)
        #: For each agent, the indices of the others.
        self.others = np.array([np.delete(everyone, index) for index in everyone])
        self.others.flags.writeable = False  # With as many envs as agents, it would be saved as part of an episode.
        self._fixed_colors = self.color[0].copy()
        self.prepare()

        observed: dict[str, spaces.Space] = {
            name: spaces.Box(-np.inf, np.inf, (cast.observation_size,)) for name, cast in casts.items()
        }
        if entity_observations:
            observed = {name: _space_of(scene) for name, scene in self.entities().items()}
        roles = {name: Role(cast.count, observed[name], self._action_space(cast)) for name, cast in casts.items()}
        state_size = sum(cast.count * cast.observation_size for cast in casts.values())
        super().__init__(n_envs, roles, max_cycles, state_size=state_size, render_mode=render_mode)

    def prepare(self) -> None:
        """Work out whatever ``vectors`` and ``entities`` need, once the bodies are laid out."""

    def vectors(self) -> Mapping[str, np.ndarray]:
        """Return mpe2's observations, by role."""
        raise NotImplementedError

    def entities(self) -> Mapping[str, Scene]:
        """Return what ``vectors`` tells, as an agent's own features and as sets of landmarks and of other agents."""
        raise NotImplementedError

    def observe(self) -> Mapping[str, np.ndarray | Scene]:
        return self.entities() if self.entity_observations else self.vectors()

    def scene(
        self,
        observers: slice,
        own: Sequence[np.ndarray] = (),
        with_others: bool = True,
        watched: slice | None = None,
    ) -> Scene:
        """Build one role's entity observations. An entity has its offset, then its colour or role if those differ.

        :param own: the observers' own features.
        :param with_others: whether the observers see the other agents.
        :param watched: the agents whose velocities the others see.
        """
        scene = {"own": self.features(*own)} if own else {}
        colors = self._fixed_colors[self.landmarks]
        if len(colors):
            channel_varies = np.ptp(colors, axis=0) > 0
            scene["landmarks"] = _with_features(self.offsets(observers, self.landmarks), colors[:, channel_varies])
        if with_others and self.n_agents > 1:
            others = self.others[observers]
            # Roles are one-hot, and the first is all zeros.
            roles = np.repeat(np.eye(len(self.casts)), [cast.count for cast in self.casts.values()], axis=0)[:, 1:]
            scene["others"] = _with_features(self.offsets_to_others(observers), roles[others])
            if watched is not None:
                is_watched = (others >= watched.start) & (others < watched.stop)
                velocities = np.where(is_watched[..., None], self.velocity[:, others], 0.0)
                scene["others"] = _with_features(scene["others"], velocities)
        return scene

    def rewards(self) -> Mapping[str, np.ndarray]:
        raise NotImplementedError

    def checked_local_ratio(self, local_ratio: float) -> float:
        ratio = check_number("local_ratio", local_ratio, high=1.0)
        if self.is_original and ratio != LOCAL_RATIO:
            raise ValueError(
                f"local_ratio={local_ratio!r} would have no effect: with physics='original', each agent gets the sum "
                "of the team's rewards. Leave it out, or use physics='mpe2'."
            )
        return ratio

    def scatter(self, env_indices: np.ndarray, landmark_half_range: float = 1.0) -> None:
        """Draw goals and places in mpe2's order, and put everything at rest and in silence."""
        for goal in self.goals.T:
            goal[env_indices] = self.rng.integers(self.landmarks.stop - self.landmarks.start, size=len(env_indices))
        self.place(env_indices, self.agents, 1.0)
        self.place(env_indices, self.landmarks, landmark_half_range)
        self.velocity[env_indices] = 0.0
        self.speech[env_indices] = 0.0

    def place(self, env_indices: np.ndarray, bodies: slice, half_range: float) -> None:
        """Put ``bodies`` at random places in a square around the origin."""
        shape = (len(env_indices), bodies.stop - bodies.start, 2)
        self.position[env_indices, bodies] = self.rng.uniform(-half_range, half_range, shape)

    def at_goals(self, values: np.ndarray) -> np.ndarray:
        """Return the goal landmarks' entries of a ``[envs, bodies, ...]`` array."""
        return values[np.arange(self.num_envs)[:, None], self.n_agents + self.goals]

    def distances_to_goal(self, bodies: slice) -> np.ndarray:
        return lengths(self.position[:, bodies] - self.at_goals(self.position))

    def offsets(self, observers: slice, targets: slice) -> np.ndarray:
        """Return where each target is as seen from each observer: ``[envs, observers, targets, 2]``."""
        points = self._points()
        return _as_vectors(points[:, None, targets] - points[:, observers, None])

    def offsets_to_others(self, observers: slice) -> np.ndarray:
        """Return the offsets to all agents but the observer itself."""
        points = self._points()
        return _as_vectors(points.take(self.others[observers], axis=1) - points[:, observers, None])

    def distances(self, observers: slice, targets: slice) -> np.ndarray:
        return geometry.distances(self.position, observers, targets)

    def surroundings(self, role: str) -> np.ndarray:
        """Return a role's observations, filled as far as ``geometry.surroundings`` goes."""
        width = self.casts[role].observation_size
        return geometry.surroundings(self.position, self.velocity, self.n_agents, self.of[role], width)

    def touching(self, observers: slice, targets: slice) -> np.ndarray:
        radius = self.physics.radius
        return self.distances(observers, targets) < radius[observers, None] + radius[targets]

    @staticmethod
    def features(*parts: np.ndarray) -> np.ndarray:
        """Join ``[envs, agents, ...]`` arrays into one vector per agent."""
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2, dtype=np.float32)

    def advance(self, actions: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        thrust = np.zeros(self.position.shape)
        for name, cast in self.casts.items():
            action = actions[name]
            bodies = self.of[name]
            if cast.body.movable and self.continuous_actions:
                # The action is (stay, left, right, down, up, *words), and the thrust is (right - left, up - down).
                thrust[:, bodies] = action[..., 2:_N_MOVES:2] - action[..., 1:_N_MOVES:2]
                action = action[..., _N_MOVES:]
            elif cast.body.movable:
                # The action is word * 5 + move.
                thrust[:, bodies] = MOVES.take(action % _N_MOVES, axis=0)
                action = action // _N_MOVES if cast.speaks else action
            if cast.speaks:
                self.speech[:, bodies] = action if self.continuous_actions else np.eye(self.n_words)[action]
        self.physics.step(self.position, self.velocity, thrust)
        return self.rewards()

    def state(self) -> np.ndarray:
        observations = self.vectors()
        return np.concatenate([observations[name].reshape(self.num_envs, -1) for name in self.casts], axis=1)

    def draw(self, copy: int) -> np.ndarray:
        half_range = 1.2 * max(1.0, np.abs(self.position[copy]).max())
        # Without rescaling, discs keep their size on the screen while the view widens.
        radii = self.physics.radius * (1.0 if self.dynamic_rescaling else half_range / 1.2)
        captions = [
            f"{name}_{number} says {self._word(speech)}"
            for name, cast in self.casts.items()
            if cast.speaks
            for number, speech in enumerate(self.speech[copy, self.of[name]])
        ]
        return draw_discs(self.position[copy, ::-1], radii[::-1], self.color[copy, ::-1], half_range, captions)

    def _points(self) -> np.ndarray:
        """The positions as ``x + iy``. NumPy is slow along a last axis of 2."""
        return self.position.view(np.complex128)[..., 0]

    def _word(self, speech: np.ndarray) -> str:
        if self.continuous_actions:
            return " ".join(f"{value:.1f}" for value in speech)
        return chr(ord("A") + int(speech.argmax())) if speech.any() else "nothing"

    def _action_space(self, cast: Cast) -> spaces.Space:
        n_moves = _N_MOVES if cast.body.movable else 0
        n_words = self.n_words if cast.speaks else 0
        if self.continuous_actions:
            return spaces.Box(0.0, 1.0, (n_moves + n_words,))
        return spaces.Discrete(max(n_moves, 1) * max(n_words, 1))

    def _refuse(self, unknown: Mapping[str, object]) -> None:
        lacks = {"benchmark_data": False, **self.lacks}
        check_keys("This task", unknown, [*keyword_defaults(type(self), below=BatchedTask), *lacks])
        for name, value in unknown.items():
            if value != lacks[name]:
                raise ValueError(
                    f"The batched task does not support {name}={value!r}. Leave it out, or use the real mpe2 task "
                    "through its 'mpe/...' id."
                )


def _as_vectors(points: np.ndarray) -> np.ndarray:
    return points[..., None].view(np.float64)


def _with_features(entities: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Append ``features`` to those of ``[envs, observers, entities, features]``."""
    features = np.broadcast_to(features, entities.shape[:3] + features.shape[-1:])
    return np.concatenate([entities, features], axis=3)


def _space_of(scene: Scene) -> spaces.Dict:
    parts: dict[str, spaces.Space] = {}
    for key, array in scene.items():
        if array.dtype == bool:
            parts[key] = spaces.MultiBinary(array.shape[2])
        else:
            parts[key] = spaces.Box(-np.inf, np.inf, array.shape[2:])
    return spaces.Dict(parts)
