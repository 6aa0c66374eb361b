"""Steps a ``VecEnv`` for training and evaluation, and gives its results as checked arrays with an entry per agent."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_marl.envs.batched import BatchedTask, TaskMonitor
from sb3_marl.envs.contract import (
    REWARDS,
    TERMINATED,
    TIMED_OUT,
    TRUNCATED,
    Info,
    StateError,
    Step,
    by_agent,
    layers_of,
    needs_our_vec_env,
    roster_of,
    speaks_contract,
)
from sb3_marl.envs.forms.masks import MASK_METHODS, loses_mask
from sb3_marl.envs.identity import EnvIdentity, Likeness
from sb3_marl.envs.learned_reward import ENV_REWARDS, LearnedReward, learned_reward_of
from sb3_marl.envs.local import LocalVecEnv
from sb3_marl.envs.vec_wrapper import MultiAgentVecWrapper
from sb3_marl.envs.watch import EnvWatch
from sb3_marl.envs.workers import WorkerVecEnv
from sb3_marl.spaces.roster import SOLO_AGENT, STATE, JointObservation, all_set

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class EnvDriver:
    """Steps a multi-agent ``VecEnv``, or a stock single-agent one as a roster of one.

    It also answers what a run needs to know in order to go on: whether this is the env of a checkpoint's steps
    (``start_run``), and whether someone else has used it (``pause`` and ``was_played_on``).
    """

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.roster = roster_of(venv)
        self._plain = not speaks_contract(venv)
        #: Whether ``read`` has anything to do. Most envs return joint observations as they are.
        self.converts_observations = self._plain or self.roster.n_frames > 1
        self._takes_floats = isinstance(self.roster.action_space, spaces.Box)
        self.learned_reward = learned_reward_of(venv)
        #: The collector that last used the env, since a model and its copy share one.
        self.stepped_by: object = None
        root = venv.unwrapped
        #: A batched task counts its own steps and resets, so it needs no watch.
        self._task = root if isinstance(root, BatchedTask) else None
        self._task_uses = 0
        self._task_checksums: list[int] | None = None
        self._task_values: dict[str, object] | None = None
        self._watch = EnvWatch(venv)
        self._is_paused = False
        #: The description of the env in the run that last started. It is None for a driver that does not train.
        self._identity: EnvIdentity | None = None
        #: Whether the next step is the first that this identity sees.
        self._is_first_step = False
        self._has_unnoted_steps = False
        self._reports_state = False
        #: What ``report_waiting`` was last told.
        self._reports_waiting = True
        self._checks_mean_reward = not self._plain and _may_hide_rewards(venv)
        #: Whether SB3's own ``VecEnv`` may be dropping masks. Ours have looked for them already.
        self._may_drop_masks = (
            self._plain and bool(self.roster.blocks[0].mask_key) and not isinstance(root, LocalVecEnv | WorkerVecEnv)
        )
        if self._may_drop_masks and not self.roster.blocks[0].observation.has_mask:
            for name in filter(venv.has_attr, MASK_METHODS):
                raise needs_our_vec_env(f"the action masks of this env's {name}()")

    def report_state(self, enabled: bool) -> None:
        """Say whether critics read the env's global state. If none does, the env need not compute it."""
        if self.roster.state_size:
            self.venv.env_method("_report_state", enabled)
            self._reports_state = enabled

    def report_waiting(self, enabled: bool) -> None:
        """Say whether critics or messages need the observations of agents that wait. If not, an AEC env skips them.

        A frame stack needs them too, since it shows actors what they observed while they waited. So do fixed
        agents that exchange messages.
        """
        self._reports_waiting = enabled
        if self.roster.has_turns:
            wrappers = [layer for layer in layers_of(self.venv) if isinstance(layer, MultiAgentVecWrapper)]
            is_heard = any(wrapper.hears_waiting_agents for wrapper in wrappers)
            observe_waiting(self.venv, enabled or is_heard or is_vecenv_wrapped(self.venv, VecFrameStack))

    def read(self, observation: Any) -> JointObservation:
        """The joint observation for what the ``VecEnv`` returned."""
        return self.roster.pack({SOLO_AGENT: observation})[0] if self._plain else self.roster.latest(observation)

    def reset(self, timestep: int = 0) -> Any:
        self.report_waiting(self._reports_waiting)  # Another driver may have used the env.
        self._is_paused = False
        self._watch.claim()
        observation = self.venv.reset() if self._identity is None else self._watch.study("reset", self.venv.reset)
        if self._may_drop_masks:
            self._refuse_masks_in(self.venv.unwrapped.reset_infos)
        self._check(timestep, self.read(observation))
        return observation

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Joint actions, in the env's units, as ``VecEnv.step`` takes them."""
        if self._plain:
            return np.asarray(self.roster.blocks[0].action.unpack(actions))
        return actions if self._takes_floats else self.roster.cast_actions(actions)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of ``to_env``."""
        return self.roster.blocks[0].action.pack(actions, (len(actions),)) if self._plain else np.asarray(actions)

    def step(self, env_actions: np.ndarray, timestep: int) -> Step:
        """Step all envs.

        :param timestep: for error messages.
        """
        if self._is_first_step:
            self._is_first_step = False
            step = self._watch.study("step", partial(self.step, env_actions, timestep))
            self.note_state()  # A counter of steps may be back at 0 when the run ends.
            return step
        self._is_paused = False
        self._has_unnoted_steps = False  # An env that is within a step, or has failed in one, may not answer.
        if isinstance(self.venv, TaskMonitor):
            self.venv.step_async(env_actions)
            step = self.venv.step_arrays()
            self._check(timestep, step.new_obs, step.rewards)
            if step.outcome is not step.new_obs:
                self._check(timestep, step.outcome, masks=False)
        else:
            step = self.take_in(self.venv.step(env_actions), timestep)
        self._has_unnoted_steps = True
        return step

    def take_in(self, result: VecEnvStepReturn, timestep: int) -> Step:
        """Check and unpack what ``VecEnv.step`` returned."""
        new_obs, mean_rewards, dones, infos = result
        if self._may_drop_masks:
            self._refuse_masks_in(infos)
        if self._plain:
            rewards = np.asarray(mean_rewards, np.float64)[:, None]
            timed_out = np.array([info.get(TIMED_OUT, False) for info in infos], bool)
            truncated = (dones & timed_out)[:, None]
            terminated = dones[:, None] & ~truncated
        else:
            rewards = by_agent(infos, REWARDS)
            terminated = by_agent(infos, TERMINATED)
            truncated = by_agent(infos, TRUNCATED)
        outcome = self.read(new_obs)
        self._check(timestep, outcome, rewards)
        if self._checks_mean_reward and not _is_mean_of(mean_rewards, rewards):
            raise ValueError(
                f"A VecEnv wrapper has changed the reward at step {timestep}, but each agent learns from its own. "
                f"Change info[{REWARDS!r}] in the wrapper, and return its mean as the reward."
            )
        ended = dones.nonzero()[0]
        if len(ended):
            outcome = {key: array.copy() for key, array in outcome.items()}
            for key, array in self._terminal_observations([infos[env_index] for env_index in ended]).items():
                outcome[key][ended] = array
            self._check(timestep, outcome, masks=not self._plain)
        env_rewards = rewards if self.learned_reward is None else np.array([info[ENV_REWARDS] for info in infos])
        return Step(new_obs, mean_rewards, dones, infos, outcome, rewards, terminated, truncated, env_rewards)

    def start_run(self, identity: EnvIdentity, may_reset: bool) -> Likeness:
        """Compare the env with the one that ``identity`` describes, which from now on describes this one.

        :param may_reset: whether no episodes are in progress, so that a trial reset costs nothing.
        """
        is_known = identity is self._identity and not identity.is_newly_loaded
        if self._task is not None and is_known and not self._task_was_edited():
            return Likeness.SAME  # Reading a task whole takes longer than a short run.
        self._watch.claim()
        self.note_state()  # For the run before, which may be another model's.
        self._is_first_step |= identity is not self._identity or identity.is_newly_loaded
        self._identity = identity
        return identity.start_run(self.venv, self._trial_reset if may_reset and identity.is_newly_loaded else None)

    def note_state(self) -> None:
        """Tell the run's identity which of the env's values training has changed. Call this before it is saved."""
        if self._identity is not None and self._has_unnoted_steps:
            self._has_unnoted_steps = False
            if not self._task_was_edited():  # What the user has set since is a setting, and not state.
                self._identity.note_state(self.venv)

    def _task_was_edited(self) -> bool:
        """Whether the user has set one of a batched task's attributes since the last run."""
        if self._task is None or self._task_values is None or not self._is_paused:
            return False
        is_unused = self._task_uses == self._task.sb3_marl_uses
        return self._task_values != self._task._plain_values() or (is_unused and self.was_played_on())

    def pause(self, for_callback: bool = False) -> None:
        """Call this before a user's code runs: at the end of a run, or before a callback."""
        self._is_paused = True
        if self._task is not None:
            self._task_uses = self._task.sb3_marl_uses
            # A call of ``restart`` or ``advance`` only shows in the task's arrays. A callback may set parts of those.
            self._task_checksums = None if for_callback else self._task._array_checksums()
            self._task_values = None if for_callback else self._task._plain_values()
            return
        if not for_callback:
            self.note_state()  # The user may change the env's settings, or close its workers, before saving.
            self._watch.claim()
        self._watch.remember(only_bookkeeping=for_callback)

    def was_played_on(self) -> bool:
        """Whether someone else has stepped, reset or seeded the env since ``pause``."""
        if not self._is_paused:
            return False
        if self._task is None:
            return self._watch.was_played_on()
        has_changed = self._task_checksums is not None and self._task_checksums != self._task._array_checksums()
        return has_changed or self._task_uses != self._task.sb3_marl_uses

    def _trial_reset(self) -> None:
        """The seeds and options stay for the reset that starts the run."""
        root = self.venv.unwrapped
        seeds, options = root._seeds, root._options
        self.reset()
        root._seeds, root._options = seeds, options

    def _terminal_observations(self, infos: Sequence[Info]) -> JointObservation:
        finals = [info["terminal_observation"] for info in infos]
        if isinstance(finals[0], dict):
            return self.read({key: np.array([final[key] for final in finals]) for key in finals[0]})
        return self.read(np.array(finals))

    def _refuse_masks_in(self, infos: Sequence[Info]) -> None:
        block = self.roster.blocks[0]
        if any(loses_mask(block.action, block.observation.space, None, info) for info in infos):
            raise needs_our_vec_env("the action masks in this env's info")

    def _check(
        self, timestep: int, observation: JointObservation, rewards: np.ndarray | None = None, masks: bool = True
    ) -> None:
        """Refuse numbers that are not finite in float32, and with ``masks`` an agent that has no allowed action."""
        if rewards is not None:
            is_finite = np.abs(rewards) <= _LARGEST_FLOAT32
            if not all_set(is_finite):
                env_index, row = np.argwhere(~is_finite)[0]
                raise ValueError(
                    f"The reward of agent {self.roster.agents[row]!r} at step {timestep} is {rewards[env_index, row]}. "
                    "Make the env return finite numbers."
                )
        self.roster.check_values(observation, f" at step {timestep}", masks)
        if self._reports_state and not np.isfinite(observation[STATE]).all():
            raise StateError(f"The env's state() at step {timestep} holds NaN or infinity. Return finite numbers.")


def observe_waiting(venv: VecEnv, enabled: bool) -> None:
    """Turn an AEC env's fresh observations of waiting agents on or off. Other envs always give them."""
    if isinstance(venv.unwrapped, LocalVecEnv | WorkerVecEnv):
        venv.env_method("_report_waiting", enabled)


def _is_mean_of(mean_rewards: np.ndarray, rewards: np.ndarray) -> bool:
    return np.allclose(mean_rewards, rewards.mean(axis=1), rtol=1e-4, atol=1e-5 * np.abs(rewards).max())


def _may_hide_rewards(venv: VecEnv) -> bool:
    """Whether a user's wrapper could change the mean reward and not the agents' own, from which they learn."""
    layers = layers_of(venv)[:-1]
    rescored = any(isinstance(layer, MultiAgentVecWrapper) and layer.rescores for layer in layers)
    return not rescored and not all(
        isinstance(layer, MultiAgentVecWrapper | LearnedReward | VecMonitor) for layer in layers
    )
