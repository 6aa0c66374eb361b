"""The ``VecEnv`` side of a batched task: episode ends, resets, seeds and snapshots."""

import math
import time
import zlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn, tile_images

from sb3_marl.envs.contract import INFOS, REWARDS, SUCCESS, TERMINATED, TIMED_OUT, TRUNCATED, Info, Step
from sb3_marl.envs.episode_monitor import EpisodeMonitor
from sb3_marl.envs.viewer import Window
from sb3_marl.spaces.layouts import VECTOR, Shape
from sb3_marl.spaces.masks import allowed_actions
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, Block, JointObservation, Roster, all_set
from sb3_marl.utils.validation import check_choice, check_count

#: The ``max_cycles`` of a task that ends by its own rules.
NO_TIME_LIMIT = 2**62


class Role(NamedTuple):
    """Some agents with equal spaces. Those of the role ``"hunter"`` are ``hunter_0``, ``hunter_1`` and so on."""

    n_agents: int
    observation_space: spaces.Space
    action_space: spaces.Space


class _Place(NamedTuple):
    """Where a role's agents are: ``members`` within their block, and ``rows`` within the roster."""

    block: Block
    members: slice
    rows: slice


class MonitorReport(NamedTuple):
    """Each env's return and length so far, and the seconds since the monitor was made."""

    returns: np.ndarray
    lengths: np.ndarray
    seconds: float


@dataclass
class LazyInfos(Sequence[Info]):
    """A step's infos, each built when it is first read. Building them all can cost as much as the step."""

    outcome: JointObservation
    dones: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: The task's own ``[envs, agents]`` numbers by key, with NaN for the agents that lack one.
    numbers: Mapping[str, np.ndarray]
    agents: Sequence[AgentID]
    #: ``[envs]``: whether each episode that has ended was a success, if the task says so.
    successes: np.ndarray | None = None
    #: A monitor sets this if any episode has ended.
    episodes: MonitorReport | None = None
    _built: dict[int, Info] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dones)

    def __getitem__(self, index: Any) -> Any:
        wanted = range(len(self.dones))[index]
        infos = self._built
        for i in wanted if isinstance(wanted, range) else [wanted]:
            if i in infos:
                continue
            infos[i] = {REWARDS: self.rewards[i], TERMINATED: self.terminated[i], TRUNCATED: self.truncated[i]}
            infos[i][TIMED_OUT] = False
            if self.numbers:
                infos[i][INFOS] = self._agent_infos(i)
            if not self.dones[i]:
                continue
            infos[i]["terminal_observation"] = {key: array[i] for key, array in self.outcome.items()}
            infos[i][TIMED_OUT] = any(self.truncated[i].tolist())
            if self.successes is not None:
                infos[i][SUCCESS] = bool(self.successes[i])
            if self.episodes is not None:
                returns, lengths, seconds = self.episodes
                infos[i]["episode"] = {"r": float(returns[i]), "l": int(lengths[i]), "t": seconds}
        return [infos[i] for i in wanted] if isinstance(wanted, range) else infos[wanted]

    def _agent_infos(self, env_index: int) -> dict[AgentID, Info]:
        rows = {key: values[env_index].tolist() for key, values in self.numbers.items()}
        return {
            agent: {key: row[index] for key, row in rows.items() if not math.isnan(row[index])}
            for index, agent in enumerate(self.agents)
        }


class BatchedTask(VecEnv):
    """A multi-agent env that holds ``n_envs`` copies of itself, along the first axis of its arrays.

    Write ``restart``, ``observe`` and ``advance``. Values go in and out as ``{role: array}``, with the axes
    ``[envs, agents of the role, ...]``. Keep all that changes in NumPy attributes with one row per env, and draw
    from ``self.rng``: a run on the task can then be resumed exactly.

    :param n_envs: the number of envs.
    :param roles: the agents, by role.
    :param max_cycles: the time limit of an episode, in steps.
    :param state_size: the width of ``state()``, if the task has one.
    :param render_mode: ``"rgb_array"`` or ``"human"``, if the task has ``draw``.
    :param has_turns: whether only the agents that ``acting`` names choose at a step, while the others wait.
    """

    frames_per_second: ClassVar[int] = 10
    metadata: dict[str, Any]
    #: Internal: the number of steps, resets and seedings so far, by which a driver sees that others use the task.
    sb3_marl_uses = 0
    # The base's attributes have mangled names, so that they cannot collide with a subclass's.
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
        self.__roster.env_agents = self.__roster.agents
        super().__init__(self.num_envs, self.__roster.observation_space, self.__roster.action_space)
        self.metadata["render_fps"] = self.frames_per_second
        self.rng = np.random.default_rng()
        self.__places = {}
        for name, role in roles.items():
            first = self._agent_id(name, 0)
            block, start = self.__roster.locate(first)
            row = self.__roster.index[first]
            self.__places[name] = _Place(block, slice(start, start + role.n_agents), slice(row, row + role.n_agents))
        self.__steps = np.zeros(self.num_envs, np.int64)
        self.__alive = np.ones((self.num_envs, len(self.__roster)), bool)
        self.__blank = self.__roster.blank((self.num_envs,))
        self.__reports_state = False
        self.__window: Window | None = None

    @property
    def sb3_marl_roster(self) -> Roster:
        """Internal: what ``get_attr(ROSTER)`` finds."""
        return self.__roster

    @abstractmethod
    def restart(self, copies: np.ndarray) -> None:
        """Begin a new episode in the envs with these indices."""

    @abstractmethod
    def observe(self) -> Mapping[str, Any]:
        """Each role's observations. A Dict space may hold an ``"action_mask"``."""

    @abstractmethod
    def advance(self, actions: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        """Take one step, and return each role's rewards: ``[envs, agents]``, or ``[envs, 1]`` if they are equal."""

    def terminated(self) -> Mapping[str, np.ndarray]:
        """Who has reached a true end, shaped like the rewards. Roles that are left out go on."""
        return {}

    def agent_infos(self) -> Mapping[str, Mapping[str, np.ndarray]]:
        """Numbers about the last ``advance``, such as costs: ``{role: {key: array}}``, shaped like the rewards."""
        return {}

    def episode_successes(self) -> np.ndarray | None:
        """``[envs]``: whether each episode counts as a success, if it ends now. None if the task does not say."""
        return None

    def acting(self) -> Mapping[str, np.ndarray]:
        """Who chooses an action now, shaped like the rewards. Roles that are left out wait. Needs ``has_turns``."""
        raise NotImplementedError(f"{type(self).__name__} has turns, so it needs an acting() that says whose it is.")

    def state(self) -> np.ndarray:
        """The global state, ``[envs, state_size]``."""
        raise NotImplementedError(f"{type(self).__name__} has no state().")

    def draw(self, copy: int) -> np.ndarray:
        """A picture of one env, as uint8 ``[height, width, 3]``."""
        raise NotImplementedError(f"{type(self).__name__} has no draw(), so it cannot be rendered.")

    def describe(self, copy: int) -> str:
        """One env as text for a terminal. In a game with hidden information, it shows what the mover may know."""
        raise NotImplementedError(f"{type(self).__name__} has no describe().")

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self.sb3_marl_uses += 1
        return super().seed(seed)

    def reset(self) -> JointObservation:
        self.sb3_marl_uses += 1
        if self._seeds[0] is None:
            self.restart(np.arange(self.num_envs))
        else:
            # As in other VecEnvs, each env's first episode depends on its own seed alone.
            for env_index, seed in enumerate(self._seeds):
                self.rng = np.random.default_rng(seed)
                self.restart(np.array([env_index]))
        self._reset_seeds()
        self.__steps[:] = 0
        self.__alive[:] = True
        return self.__observation(self.__alive)

    def step_async(self, actions: np.ndarray) -> None:
        actions = np.asarray(actions)
        shape = (self.num_envs, self.__roster.action_size)
        if actions.shape != shape:
            raise ValueError(f"Expected actions of shape {shape}, not {actions.shape}.")
        self.sb3_marl_uses += 1
        self.__actions = {}
        for name, (block, members, _) in self.__places.items():
            packed = block.actions_in(actions)[:, members]
            box = block.action.flat_box
            if box is None:
                self.__actions[name] = block.action.unpack(packed)
            else:
                self.__actions[name] = np.asarray(np.minimum(np.maximum(packed, box.low), box.high), box.dtype)

    def step_wait(self) -> VecEnvStepReturn:
        step = self._step_arrays()
        return step.new_obs, step.mean_rewards, step.dones, step.infos[:]  # type: ignore[return-value]

    def _step_arrays(self) -> Step:
        """Step all envs with the actions of ``step_async``, and reset those that are done."""
        was_alive = self.__alive
        rewards = self.__by_agent("advance", self.advance(self.__actions), np.float64, every_role=True)
        if not (self.__roster.has_turns or all_set(was_alive)):
            # An array cannot leave an agent out, so without turns the reward of one that is done means nothing.
            rewards = np.where(was_alive, rewards, 0.0)
        numbers = self.__numbers()
        self.__steps += 1
        ends = self.terminated()
        if not ends and self.__steps.max() < self.max_cycles:
            # In most steps nobody ends, which spares all these flags.
            terminated, truncated = np.zeros((2, *was_alive.shape), bool)
            dones = np.zeros(self.num_envs, bool)
        else:
            terminated = was_alive & self.__by_agent("terminated", ends, np.bool_, every_role=False)
            survives = was_alive & ~terminated
            truncated = survives & (self.__steps >= self.max_cycles)[:, None]
            self.__alive = survives & ~truncated
            dones = ~self.__alive.any(axis=1)
        outcome = self.__observation(was_alive)
        new_obs = outcome
        ended = dones.nonzero()[0]
        successes = None
        if len(ended):
            successes = deepcopy(self.episode_successes())
            self.__steps[ended] = 0
            self.__alive[ended] = True
            self.restart(ended)
            new_obs = self.__observation(self.__alive | was_alive)
        if self.render_mode == "human":
            self.render()
        mean_rewards = rewards.sum(axis=1, dtype=np.float32) / rewards.shape[1]
        infos = LazyInfos(outcome, dones, rewards, terminated, truncated, numbers, self.__roster.agents, successes)
        return Step(new_obs, mean_rewards, dones, infos, outcome, rewards, terminated, truncated, rewards)

    def _agent_id(self, role: str, number: int) -> str:
        return f"{role}_{number}"

    def __by_agent(self, method: str, by_role: Mapping[str, np.ndarray], dtype: type, every_role: bool) -> np.ndarray:
        """What one of the task's methods returned by role, as ``[envs, agents]``."""
        if not self.__places.keys() >= by_role.keys() or (every_role and len(by_role) < len(self.__places)):
            raise ValueError(f"{method}() returned the roles {list(by_role)}, but the task has {list(self.__places)}.")
        values: np.ndarray = np.zeros(self.__alive.shape, dtype)
        for name, value in by_role.items():
            part = values[:, self.__places[name].rows]
            # A flat array would be spread over the agents, not the envs, whenever the two counts are equal.
            if np.shape(value) not in (part.shape, (self.num_envs, 1)):
                raise ValueError(f"{method}() returned shape {np.shape(value)} for role {name!r}. Return {part.shape}.")
            part[:] = value
        return values

    def __numbers(self) -> dict[str, np.ndarray]:
        """What ``agent_infos`` returns, as ``[envs, agents]`` by key."""
        numbers: dict[str, np.ndarray] = {}
        for role, info in self.agent_infos().items():
            if role not in self.__places or not isinstance(info, Mapping):
                raise ValueError(f"agent_infos() must return {{role: {{key: array}}}}, for {list(self.__places)}.")
            rows = self.__places[role].rows
            for key, value in info.items():
                values = self.__by_agent("agent_infos", {role: value}, np.float64, every_role=False)[:, rows]
                if not np.isfinite(values[self.__alive[:, rows]]).all():
                    raise ValueError(f"The {key!r} of role {role!r} in agent_infos() holds NaN or infinity.")
                numbers.setdefault(key, np.full(self.__alive.shape, np.nan))[:, rows] = values
        return numbers

    def __observation(self, observing: np.ndarray) -> JointObservation:
        """The joint observation. It holds zeros for the agents that are not ``observing``."""
        packed = {key: array.copy() for key, array in self.__blank.items()}
        packed[ACTING][:] = self.__alive
        observations = self.observe()
        for name, (block, members, _) in self.__places.items():
            batch = (self.num_envs, members.stop - members.start)
            value: Any = observations.get(name)
            shape = value.shape if type(value) is np.ndarray and value.dtype.kind == "f" else ()
            if shape[:2] == batch and shape[2:] == block.observation.flat_shape:
                packed[block.keys[VECTOR]][:, members] = value
            else:
                self.__pack(name, observations, batch, packed)
        if not all_set(observing):
            for block in self.__roster.blocks:
                for key in block.keys.values():
                    packed[key][~observing[:, block.rows]] = 0
        if self.__roster.has_turns:
            self.__mark_turns(packed)
        if self.__reports_state:
            packed[STATE][:] = self.state()
        return packed

    def __pack(self, role: str, observations: Mapping[str, Any], batch: Shape, into: JointObservation) -> None:
        """Write a role's observations and action masks, whatever its space is."""
        block, members, _ = self.__places[role]
        try:
            if role not in observations:
                raise ValueError("is missing")
            for name, array in block.observation.pack(observations[role], batch).items():
                into[block.keys[name]][:, members] = array
            allowed = allowed_actions(block.action, observations[role], batch=batch)
        except ValueError as error:
            raise ValueError(f"observe()'s entry for role {role!r} {error}, after the axes {batch}.") from None
        if allowed is not None and block.mask_key:
            into[block.mask_key][:, members] = allowed

    def __mark_turns(self, packed: JointObservation) -> None:
        """Split the living agents into those that act and those that wait."""
        alive = self.__alive
        acting = alive & self.__by_agent("acting", self.acting(), np.bool_, every_role=False)
        stuck = alive.any(axis=1) & ~acting.any(axis=1)
        if stuck.any():
            raise ValueError(
                f"acting() names no living agent in env {stuck.argmax()}, but its episode has not ended. Pass the "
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
        """The state of the episodes in progress, or None if it cannot be saved."""
        return {
            "arguments": self.__arguments,
            "arrays": self.__arrays(),
            "steps": self.__steps,
            "present": self.__alive,  # The name that saved files have.
            "rng": self.rng.bit_generator.state,
        }

    def _restore_episodes(self, saved: Mapping[str, Any]) -> bool:
        """Go on from ``_save_episodes``, if that was of this task, with the same arguments and as many envs."""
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
        self.sb3_marl_uses += 1
        return True

    def _array_checksums(self) -> list[int]:
        return [zlib.crc32(array.tobytes()) for array in self.__arrays().values()]

    def _plain_values(self) -> dict[str, object]:
        """The public attributes that are not arrays with a row for each env, in a form that is quick to compare."""
        values: dict[str, object] = {}
        for name in vars(self).keys() - {*self.__arrays(), "reset_infos", "sb3_marl_uses"}:
            value = vars(self)[name]
            if not name.startswith("_") and isinstance(value, np.ndarray | np.generic):
                values[name] = value.tobytes()
            elif not name.startswith("_") and isinstance(value, int | float | str | tuple | list | dict):
                values[name] = repr(value)
        return values

    def __arrays(self) -> dict[str, np.ndarray]:
        """The subclass's attributes that have a row for each env."""
        own = {name: value for name, value in vars(self).items() if not name.startswith("_BatchedTask__")}
        return {
            name: value
            for name, value in own.items()
            if isinstance(value, np.ndarray) and value.shape[:1] == (self.num_envs,) and value.flags.writeable
        }

    def get_images(self) -> Sequence[np.ndarray]:
        return [self.draw(env_index) for env_index in range(self.num_envs)]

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
            raise ValueError("A batched task is one object, so a change applies to all of its envs. Omit indices.")


class TaskMonitor(EpisodeMonitor):
    """The monitor of a batched task. ``step_arrays`` is a quicker ``step_wait``, which builds no infos yet."""

    venv: BatchedTask

    def step_wait(self) -> VecEnvStepReturn:
        step = self.step_arrays()
        return step.new_obs, step.mean_rewards, step.dones, step.infos[:]  # type: ignore[return-value]

    def step_arrays(self) -> Step:
        step = self.venv._step_arrays()
        self.episode_returns += step.mean_rewards
        self.episode_lengths += 1
        ended = step.dones.nonzero()[0]
        if len(ended):
            assert isinstance(step.infos, LazyInfos)
            seconds = round(time.time() - self.t_start, 6)
            step.infos.episodes = MonitorReport(self.episode_returns.copy(), self.episode_lengths.copy(), seconds)
            self.episode_returns[ended] = 0
            self.episode_lengths[ended] = 0
            self.episode_count += len(ended)
        return step


def monitored(task: BatchedTask) -> EpisodeMonitor:
    """A task that has a ``step_wait`` of its own is always stepped through that."""
    return TaskMonitor(task) if type(task).step_wait is BatchedTask.step_wait else EpisodeMonitor(task)
