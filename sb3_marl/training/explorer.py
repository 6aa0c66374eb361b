"""How a model acts while it trains: the warm-up, epsilon, action noise, and the RNN state in each env."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.rollouts import Acted, RnnState
from sb3_marl.envs.driver import Step
from sb3_marl.networks.heads import GREEDY
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.storage.values import find_unsaved
from sb3_marl.training.action_noise import TERMS, NoiseSetting, fingerprint, random_actions, read_noise

#: These cannot be edited, so there is no need to compare their numbers at each step.
_FROZEN_NOISES = (GaussianNoise, OrnsteinUhlenbeckNoise, type(None))


class NoiseProcess:
    """The running action noise: ``[envs, joint action]`` arrays, whose columns for discrete actions stay 0."""

    def __init__(self, roster: Roster, noise: NoiseSetting, n_envs: int) -> None:
        self.n_envs = n_envs
        self.fingerprint = fingerprint(noise)
        self._terms, custom = read_noise(roster, noise)
        #: Users' own ``ActionNoise`` subclasses: the columns, and an instance per env.
        self._custom = [(columns, [copy.deepcopy(own) for _ in range(n_envs)]) for columns, own in custom]
        layouts = [block.action for block in roster.blocks for _ in block.agents]
        is_continuous = np.concatenate([np.arange(layout.size) < layout.n_continuous for layout in layouts])
        self._limit = np.where(is_continuous, 1.0, np.inf)
        self.value = np.tile(self._terms["start"], (n_envs, 1))
        self.sigma = np.tile(self._terms["sigma"], (n_envs, 1))

    def perturb(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Advance the noise by a step, and return the noisy actions."""
        terms = self._terms
        kicks = self.sigma * terms["kick"] * rng.standard_normal(self.value.shape)
        self.value = terms["keep"] * self.value + terms["drift"] + kicks
        for columns, instances in self._custom:
            self.value[:, columns] = [np.ravel(instance()) for instance in instances]
        noisy = actions.astype(np.float64) + self.value
        return np.minimum(np.maximum(noisy, -self._limit), self._limit).astype(np.float32)

    def restart(self, env_indices: np.ndarray) -> None:
        self.value[env_indices] = self._terms["start"]
        for _, instances in self._custom:
            for env_index in env_indices:
                instances[env_index].reset()

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """Restart the noise of these envs, and decay their sigma."""
        self.restart(env_indices)
        floor = np.minimum(self._terms["sigma_min"], self._terms["sigma"])
        self.sigma[env_indices] = np.maximum(self.sigma[env_indices] * self._terms["decay"], floor)

    def get_state(self) -> dict[str, Any]:
        return {"value": self.value, "sigma": self.sigma, "terms": self._terms}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state of the same noise. With another number of envs, only the decay carries over."""
        if not all(np.array_equal(state["terms"][name], self._terms[name]) for name in TERMS):
            return
        if state["value"].shape == self.value.shape:
            self.value = state["value"].copy()
            self.sigma = state["sigma"].copy()
        else:
            self.sigma[:] = state["sigma"].mean(axis=0)


class Explorer:
    """All that acting in training adds to ``policy.act``, for both bases."""

    def __init__(self) -> None:
        #: Pretrained actors take the first steps themselves, in place of random actions.
        self.skips_warm_up = False
        #: How a Q head samples now.
        self.exploration = GREEDY
        self.noise: NoiseProcess | None = None
        #: The ``action_noise`` that it follows.
        self._noise_setting: NoiseSetting = None
        #: The noise as it was saved, until the model has an env again.
        self._saved_noise: dict[str, Any] | None = None
        #: That of all networks, as ``policy.act`` takes it ``with_critics``.
        self.rnn_state: RnnState = ()

    def act(
        self,
        policy: MultiAgentPolicy,
        observation: JointObservation,
        rng: np.random.Generator,
        generator: th.Generator,
        warming_up: bool = False,
    ) -> Acted:
        """What ``policy.act`` returns, with exploration. Hand the next RNN state to ``end_step``."""
        if warming_up and not self.skips_warm_up:
            # The LSTMs rest while the actions are random, since observations cannot be normalised yet.
            actions = random_actions(policy.roster, policy.with_own_masks(observation), len(observation[ACTING]), rng)
            return actions, {}, self.rnn_state
        # A pretrained Q-network fills the buffer with its own play, and so explores as little as in ``predict``.
        exploration = None if warming_up else self.exploration
        actions, extras, rnn_state = policy.act(
            observation,
            self.rnn_state,
            sample=True,
            generator=generator,
            with_critics=True,
            exploration=exploration,
            lose_messages=True,
        )
        return actions if self.noise is None else self.noise.perturb(actions, rng), extras, rnn_state

    def use_noise(self, roster: Roster, action_noise: NoiseSetting, n_envs: int) -> None:
        """Follow the model's ``action_noise``, which its user may have replaced or edited since the last call."""
        if self.noise is not None and self.noise.n_envs == n_envs:
            is_unchanged = action_noise is self._noise_setting and isinstance(action_noise, _FROZEN_NOISES)
            if is_unchanged or fingerprint(action_noise) == self.noise.fingerprint:
                return
        unsaved = find_unsaved(action_noise)
        if unsaved is not None:
            raise ValueError(
                f"action_noise was {unsaved[1].description}, which a checkpoint cannot hold. To go on training, "
                "pass action_noise to load(), or set model.action_noise."
            )
        state = self._noise_state()
        self.noise = NoiseProcess(roster, action_noise, n_envs)
        self._noise_setting = action_noise
        if state is not None:
            self.noise.set_state(state)
        self._saved_noise = None

    def start_episodes(self, n_envs: int, n_agents: int, rnn_sizes: Sequence[int]) -> None:
        """Start anew in all envs."""
        self.rnn_state = tuple(np.zeros((n_envs, n_agents, size), np.float32) for size in rnn_sizes)
        if self.noise is not None:
            self.noise.restart(np.arange(n_envs))

    def end_step(self, step: Step, rnn_state: RnnState = ()) -> None:
        # An agent that respawns starts its next life from an RNN state of zeros.
        self.rnn_state = rnn_state
        for part in rnn_state:
            if part.size:
                part[step.terminated | step.truncated | step.dones[:, None]] = 0
        if self.noise is not None and np.count_nonzero(step.dones):
            self.noise.end_episodes(np.flatnonzero(step.dones))

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise_state(), "cloned": self.skips_warm_up, "state": self.rnn_state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_noise = state["noise"]
        self.skips_warm_up = state["cloned"]
        self.rnn_state = state["state"]

    def _noise_state(self) -> dict[str, Any] | None:
        return self._saved_noise if self.noise is None else self.noise.get_state()
