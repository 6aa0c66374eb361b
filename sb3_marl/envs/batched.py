"""The ``VecEnv`` side of a batched task: episode ends, resets, seeds and snapshots."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn, tile_images

from sb3_marl.envs.array_steps import ArrayStep
from sb3_marl.envs.viewer import Window
from sb3_marl.spaces.masks import allowed_actions
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, Block, JointObservation, Roster
from sb3_marl.utils.flags import all_set
from sb3_marl.utils.validation import check_choice, check_count


class Role(NamedTuple):
    """Some agents with equal spaces. Those of the role ``"hunter"`` are ``hunter_0``, ``hunter_1`` and so on."""

    n_agents: int
    observation_space: spaces.Space
    action_space: spaces.Space


class _Place(NamedTuple):
    """Where a role's agents are: ``seats`` within their block, and ``rows`` within the roster."""

    block: Block
    seats: slice
    rows: slice


class BatchedTask(VecEnv):
    """A multi-agent env whose copies are the first axis of its arrays.

    Write ``restart``, ``observe`` and ``advance``. Values go in and out as ``{role: array}``, with the axes
    ``[copies, agents of the role, ...]``. Keep all that changes in NumPy attributes with one row per copy, and draw
    from ``self.rng``: a run on the task can then be resumed exactly.

    :param n_envs: the number of copies.
    :param roles: the agents, by role.
    :param max_cycles: the time limit of an episode, in steps.
    :param state_size: the width of ``state()``, if the task has one.
    :param render_mode: ``"rgb_array"`` or ``"human"``, if the task has ``draw``.
    :param has_turns: whether only the agents that ``acting`` names choose at a step, while the others wait.
    """

    frames_per_second: ClassVar[int] = 10
    metadata: dict[str, Any]
    # Our own attributes have mangled names, so that a user's ``self._steps`` is not ours.
    __arguments: dict[str, str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        # The plain arguments are kept, so that a run is only resumed in the task that it was saved from.
        arguments = [*enumerate(args[1:]), *kwargs.items()]
        task.__arguments = {
            str(name): str(value)
            for name, value in arguments
            if name not in ("n_envs", "render_mode") and isinstance(value, Real | str | list | tuple)
        }
        return task

    def __init__(
        self,
        n_envs: int,
        roles: Mapping[str, Role],
        max_cycles: int,
        *,
        state_size: int = 0,
        render_mode: str | None = None,
        has_turns: bool = False,
    ) -> None:
        check_choice("render_mode", render_mode, (None, "rgb_array", "human"))
        self.num_envs = check_count("n_envs", n_envs)
        self.max_cycles = check_count("max_cycles", max_cycles)
        self.render_mode = render_mode
        agent_spaces = {
            self._agent_id(name, number): (role.observation_space, role.action_space)
            for name, role in roles.items()
            for number in range(check_count(f"The number of agents of role {name!r}", role.n_agents))
        }
        self.__roster = Roster(agent_spaces, state_size, has_turns=has_turns)
        self.possible_agents = list(self.__roster.agents)
        super().__init__(self.num_envs, self.__roster.observation_space, self.__roster.action_space)
        self.metadata["render_fps"] = self.frames_per_second
        self.rng = np.random.default_rng()
        self.__places = {}
        for name, role in roles.items():
            first = self._agent_id(name, 0)
            block, seat = self.__roster.locate(first)
            row = self.__roster.index[first]
            self.__places[name] = _Place(block, slice(seat, seat + role.n_agents), slice(row, row + role.n_agents))
        self.__steps = np.zeros(self.num_envs, np.int64)
        self.__alive = np.ones((self.num_envs, len(self.__roster)), bool)
        self.__reports_state = False
        self.__window: Window | None = None

    @property
    def sb3_marl_roster(self) -> Roster:
        """Internal: what ``get_attr(ROSTER)`` finds."""
        return self.__roster

    @abstractmethod
    def restart(self, copies: np.ndarray) -> None:
        """Begin a new episode in the copies with these indices."""

    @abstractmethod
    def observe(self) -> Mapping[str, Any]:
        """Each role's observations. A Dict space may hold an ``"action_mask"``."""

    @abstractmethod
    def advance(self, actions: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        """Take one step, and return each role's rewards: ``[copies, agents]``, or ``[copies, 1]`` if they are equal."""

    def terminated(self) -> Mapping[str, np.ndarray]:
        """Who has reached a true end, shaped like the rewards. Roles that are left out go on."""
        return {}

    def acting(self) -> Mapping[str, np.ndarray]:
        """Who chooses an action now, shaped like the rewards. Roles that are left out wait. Needs ``has_turns``."""
        raise NotImplementedError(f"{type(self).__name__} has turns, so it needs an acting() that says whose it is.")

    def state(self) -> np.ndarray:
        """The global state, ``[copies, state_size]``."""
        raise NotImplementedError(f"{type(self).__name__} has no state().")

    def draw(self, copy: int) -> np.ndarray:
        """A picture of one copy, as uint8 ``[height, width, 3]``."""
        raise NotImplementedError(f"{type(self).__name__} has no draw(), so it cannot be rendered.")

    def describe(self, copy: int) -> str:
        """One copy as text for a terminal. In a game with hidden information, it shows what the mover may know."""
        raise NotImplementedError(f"{type(self).__name__} has no describe().")

    def reset(self) -> JointObservation:
        if self._seeds[0] is None:
            self.restart(np.arange(self.num_envs))
        else:
            # As in other VecEnvs, a copy's first episode depends on its own seed alone.
            for copy, seed in enumerate(self._seeds):
                self.rng = np.random.default_rng(seed)
                self.restart(np.array([copy]))
        self._reset_seeds()
        self.__steps[:] = 0
        self.__alive[:] = True
        return self.__observation(self.__alive)

    def step_async(self, actions: np.ndarray) -> None:
        actions = np.asarray(actions)
        if actions.shape != (self.num_envs, self.__roster.action_size):
            raise ValueError(
                f"Expected actions of shape {(self.num_envs, self.__roster.action_size)}, not {actions.shape}."
            )
        self.__actions = {
            name: block.action.unpack(block.actions_in(actions)[:, seats])
            for name, (block, seats, _) in self.__places.items()
        }

    def step_wait(self) -> VecEnvStepReturn:
        step = self._step_arrays()
        return step.new_obs, step.mean_rewards, step.dones, step.infos()

    def _step_arrays(self) -> ArrayStep:
        was_alive = self.__alive
        rewards = self.__by_agent("advance", self.advance(self.__actions), np.float64, every_role=True)
        if not (self.__roster.has_turns or all_set(was_alive)):
            # An array cannot leave an agent out, so a task without turns may put anything in the place of the dead.
            rewards = np.where(was_alive, rewards, 0.0)
        self.__steps += 1
        terminated = was_alive & self.__by_agent("terminated", self.terminated(), np.bool_, every_role=False)
        survives = was_alive & ~terminated
        truncated = survives & (self.__steps >= self.max_cycles)[:, None]
        self.__alive = survives & ~truncated
        outcome = self.__observation(was_alive)
        new_obs = outcome
        dones = np.zeros(self.num_envs, bool) if all_set(self.__alive) else ~self.__alive.any(axis=1)
        ended = dones.nonzero()[0]
        if len(ended):
            self.__steps[ended] = 0
            self.__alive[ended] = True
            self.restart(ended)
            new_obs = self.__observation(self.__alive | was_alive)
        if self.render_mode == "human":
            self.render()
        mean_rewards = rewards.sum(axis=1, dtype=np.float32) / rewards.shape[1]
        return ArrayStep(new_obs, outcome, mean_rewards, dones, rewards, terminated, truncated)

    def _agent_id(self, role: str, number: int) -> str:
        return f"{role}_{number}"

    def __by_agent(self, method: str, by_role: Mapping[str, np.ndarray], dtype: type, every_role: bool) -> np.ndarray:
        """What one of the task's methods returned by role, as ``[copies, agents]``."""
        if not self.__places.keys() >= by_role.keys() or (every_role and len(by_role) < len(self.__places)):
            raise ValueError(f"{method}() returned the roles {list(by_role)}, but the task has {list(self.__places)}.")
        values: np.ndarray = np.zeros(self.__alive.shape, dtype)
        for name, value in by_role.items():
            part = values[:, self.__places[name].rows]
            # A flat array would be spread over the agents, not the copies, whenever the two counts are equal.
            if np.shape(value) not in (part.shape, (self.num_envs, 1)):
                raise ValueError(f"{method}() returned shape {np.shape(value)} for role {name!r}. Return {part.shape}.")
            part[:] = value
        return values

    def __observation(self, observing: np.ndarray) -> JointObservation:
        """The joint observation. It holds zeros for the agents that are not ``observing``."""
        packed = self.__roster.blank((self.num_envs,))
        observations = self.observe()
        packed[ACTING][:] = self.__alive
        for name, (block, seats, _) in self.__places.items():
            batch = (self.num_envs, seats.stop - seats.start)
            try:
                if name not in observations:
                    raise ValueError("is missing")
                for field, array in block.observation.pack(observations[name], batch).items():
                    packed[block.keys[field]][:, seats] = array
                allowed = allowed_actions(block.action, observations[name], batch=batch)
                if allowed is not None and block.mask_key:
                    packed[block.mask_key][:, seats] = allowed
            except ValueError as error:
                raise ValueError(f"observe()'s entry for role {name!r} {error}, after the axes {batch}.") from None
        if not all_set(observing):
            for block in self.__roster.blocks:
                for key in block.keys.values():
                    packed[key][~observing[:, block.rows]] = 0
        if self.__roster.has_turns:
            self.__mark_turns(packed)
        if self.__reports_state:
            packed[STATE][:] = self.state()
        return packed

    def __mark_turns(self, packed: JointObservation) -> None:
        """Split the living into those that act and those that wait."""
        alive = self.__alive
        acting = alive & self.__by_agent("acting", self.acting(), np.bool_, every_role=False)
        stuck = alive.any(axis=1) & ~acting.any(axis=1)
        if stuck.any():
            raise ValueError(
                f"acting() names no living agent in copy {stuck.argmax()}, but its episode has not ended. Pass the "
                "turn on in advance(), or end the episode in terminated()."
            )
        packed[ACTING] = acting
        packed[WAITING] = alive & ~acting
        for block in self.__roster.blocks:
            if block.mask_key:
                packed[block.mask_key] |= ~acting[:, block.rows, None]

    def _report_state(self, enabled: bool) -> None:
        """A learner asks for the state when its critics read it."""
        self.__reports_state = enabled

    def _save_episodes(self) -> dict[str, Any] | None:
        """All that a resumed run needs, or None if that cannot be had."""
        return {
            "arguments": self.__arguments,
            "arrays": self.__arrays(),
            "steps": self.__steps,
            "present": self.__alive,
            "rng": self.rng.bit_generator.state,
        }

    def _restore_episodes(self, saved: Mapping[str, Any]) -> bool:
        """Go on from ``_save_episodes``, if that was of this task, with the same arguments and as many copies."""
        if saved["arguments"] != self.__arguments or saved["present"].shape != self.__alive.shape:
            return False
        self.restart(np.arange(self.num_envs))  # Some arrays may only exist from here on.
        arrays = self.__arrays()
        saved_shapes = {name: array.shape for name, array in saved["arrays"].items()}
        if saved_shapes != {name: array.shape for name, array in arrays.items()}:
            return False
        for name, array in saved["arrays"].items():
            if array.dtype == arrays[name].dtype:
                arrays[name][...] = array  # In place, because the task may hold views of it.
            else:
                setattr(self, name, array.copy())
        self.__steps[:] = saved["steps"]
        self.__alive[:] = saved["present"]
        self.rng.bit_generator.state = saved["rng"]
        self._reset_seeds()
        return True

    def __arrays(self) -> dict[str, np.ndarray]:
        own = {name: value for name, value in vars(self).items() if not name.startswith("_BatchedTask__")}
        return {
            name: value
            for name, value in own.items()
            if isinstance(value, np.ndarray) and value.shape[:1] == (self.num_envs,) and value.flags.writeable
        }

    def get_images(self) -> Sequence[np.ndarray]:
        return [self.draw(copy) for copy in range(self.num_envs)]

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if (mode or self.render_mode) != "human":
            return super().render(mode)
        self.__window = self.__window or Window(self.frames_per_second)
        self.__window.show(tile_images(self.get_images()))
        return None

    def close(self) -> None:
        if self.__window is not None:
            self.__window.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.__require_all(indices)
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self.__require_all(indices)
        return [getattr(self, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def __require_all(self, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise ValueError("A batched task is one object, so a change applies to all of its copies. Omit indices.")
