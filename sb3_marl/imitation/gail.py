"""Generative adversarial imitation (Ho and Ermon 2016, arXiv 1606.03476), as a wrapper around the env."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_marl.datasets.agent_steps import split
from sb3_marl.datasets.demonstrations import Demonstrations, DemonstrationSource, as_demonstrations
from sb3_marl.envs.contract import REWARDS
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import ENV_REWARDS, LearnedReward, RewardFunction
from sb3_marl.envs.make import as_vec_env
from sb3_marl.imitation.absorbing import AbsorbingState
from sb3_marl.imitation.cloning import CLONING_STEPS, fit_actors, protect_clone, steps_by_model
from sb3_marl.imitation.cloning_term import CloningTerm
from sb3_marl.imitation.cross_validation import CrossValidatedTrainer
from sb3_marl.imitation.discriminator_trainer import DiscriminatorTrainer
from sb3_marl.imitation.feature_ranges import FeatureRanges
from sb3_marl.imitation.length_bias import LengthCheck
from sb3_marl.imitation.steps import ACTIONS, ExpertSteps
from sb3_marl.networks.imitation_losses import imitation_reward
from sb3_marl.networks.pair_discriminators import has_pairs
from sb3_marl.players.lineup import SeveralModels
from sb3_marl.spaces.groups import Groups, resolve_groups
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster, refuse_sets
from sb3_marl.spaces.tensors import ActionScale, batch_last
from sb3_marl.spaces.views import AgentView, Side
from sb3_marl.storage.archive import File, read_archive, write_archive
from sb3_marl.storage.upgrades.imitation import upgraded_learned_reward
from sb3_marl.storage.values import Decoder, Encoder
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.given_arguments import notes_given_arguments
from sb3_marl.utils.schedules import storable_schedule
from sb3_marl.utils.validation import check_choice, check_count, check_number

_KIND = "learned reward"
#: The key of the discriminators' state in saved files, as the first release named it.
_DISCRIMINATORS = "judge"
_FEWEST_STEPS_PER_UPDATE = 16
#: A cloning error is small beside a critic's values, so it takes this much to hold an actor to the demonstrations.
_CLONING_WEIGHT = 100.0
#: Actors that cannot fit the demonstrations must not be held to their clone. At this loss, the weight is halved.
_CLOSE_FIT = 0.002


@dataclass(frozen=True)
class _Settings:
    """The wrapper's checked arguments. Saved files hold them under these names."""

    discriminators: str
    discriminator_groups: Groups
    reward: str
    range_penalty: float
    env_reward_weight: float | Schedule
    cloning_steps: int
    cloning_weight: float | Schedule | None
    schedule_steps: int | None
    net_arch: list[int]
    learning_rate: float
    batch_size: int
    steps_per_update: int | None
    buffer_size: int
    seed: int | None


class GAILRewardWrapper(LearnedReward):
    """Rewards each agent for acting like its expert. Discriminators learn to tell the two apart as the env is stepped.

    Untrained actors start as clones of the experts, and keep a cloning term in their loss. An agent whose group has no
    demonstrations keeps the env's reward.

    :param vec_env: any env that an algorithm takes. Make this the outermost wrapper.
    :param demonstrations: ``Demonstrations``, or the path of their file.
    :param discriminators: ``"whole"`` is one network on the observation and action. ``"ensemble"`` adds small ones for
        pairs of features, and weights all by how they do on held-out episodes. ``"auto"`` takes the second wherever it
        can work.
    :param discriminator_groups: who shares a discriminator, written like ``policy_groups``.
    :param reward: ``"logit"`` is ``ln D - ln(1 - D)``; ``"absorbing"`` is that, corrected for terminations;
        ``"positive"`` is ``-ln(1 - D)``; ``"centered"`` is that less ``ln 2``, within [-0.5, 1.5]. None is
        ``"absorbing"``.
    :param range_penalty: the most that a step's logit loses if a feature lies outside the demonstrations' range.
    :param env_reward_weight: how much of the env's reward is added: a number, or a function of the remaining progress.
    :param cloning_steps: the gradient steps of behaviour cloning with which untrained actors start.
    :param cloning_weight: the weight of the cloning term in the actors' loss, as a number or such a function. None is
        100, and less the worse the clone fits. It is 0 if the env's reward is added, since a team may then be right to
        depart from its experts.
    :param schedule_steps: the steps over which that progress falls from 1 to 0.
    :param net_arch: the hidden widths of a whole step's discriminator.
    :param learning_rate: its rate. The rates of the pairs and of the weights are in proportion.
    :param batch_size: the experts' steps in one update, and as many of the learner's.
    :param steps_per_update: joint steps between updates. None is 16, or the number of envs if that is more.
    :param buffer_size: how many of the learner's latest steps the discriminators learn from. An ensemble keeps
        the first steps in a fiftieth of it.
    :param seed: seeds the discriminators. None follows the seed that a model gives its env.
    :param device: where the discriminators go.
    """

    _given_arguments: frozenset[str]

    @notes_given_arguments
    def __init__(
        self,
        vec_env: Any,
        demonstrations: DemonstrationSource,
        *,
        discriminators: str = "auto",
        discriminator_groups: Groups = "independent",
        reward: str | None = None,
        range_penalty: float = 2.0,
        env_reward_weight: float | Schedule = 0.0,
        cloning_steps: int = CLONING_STEPS,
        cloning_weight: float | Schedule | None = None,
        schedule_steps: int | None = None,
        net_arch: Sequence[int] = (64, 64),
        learning_rate: float = 1e-3,
        batch_size: int = 128,
        steps_per_update: int | None = None,
        buffer_size: int = 50_000,
        seed: int | None = None,
        device: th.device | str = "auto",
    ) -> None:
        check_choice("discriminators", discriminators, ("auto", "whole", "ensemble"))
        if reward is not None:
            check_choice("reward", reward, ("absorbing", "logit", "centered", "positive"))
        if (callable(env_reward_weight) or callable(cloning_weight)) and schedule_steps is None:
            raise ValueError("A wrapper is not told how long training lasts. With a schedule, pass schedule_steps.")
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of widths, not {net_arch!r}.")
        self._settings = _Settings(
            discriminators=discriminators,
            discriminator_groups=discriminator_groups,
            reward=reward or "absorbing",
            range_penalty=check_number("range_penalty", range_penalty),
            env_reward_weight=storable_schedule("env_reward_weight", env_reward_weight),
            cloning_steps=check_count("cloning_steps", cloning_steps, 0),
            cloning_weight=None if cloning_weight is None else storable_schedule("cloning_weight", cloning_weight),
            schedule_steps=None if schedule_steps is None else check_count("schedule_steps", schedule_steps),
            net_arch=[check_count("A width in net_arch", width) for width in net_arch],
            learning_rate=check_number("learning_rate", learning_rate),
            batch_size=check_count("batch_size", batch_size),
            steps_per_update=None if steps_per_update is None else check_count("steps_per_update", steps_per_update),
            buffer_size=check_count("buffer_size", buffer_size),
            seed=None if seed is None else check_count("seed", seed, 0),
        )
        venv = as_vec_env(vec_env)
        # SB3 logs returns from a monitor, which must sit inside this wrapper to see the env's own.
        monitored = is_vecenv_wrapped(venv, VecMonitor) or venv.env_is_wrapped(Monitor)[0]
        super().__init__(venv if monitored else VecMonitor(venv))
        self._driver = EnvDriver(self.venv)
        if self._driver.learned_reward is not None:
            raise ValueError("This env has a GAILRewardWrapper already. Put all demonstrations in one.")
        roster = self._driver.roster
        refuse_sets(roster, "GAIL's discriminators", "Use behavior_cloning.")
        self._demonstrations = as_demonstrations(demonstrations)
        self._experts = ExpertSteps(self._demonstrations, roster)
        self._ranges = FeatureRanges(self._experts)
        self._scale = ActionScale(roster)
        self._device = get_device(device)
        self._n_steps = 0
        #: The loss that cloning has ended with, by the number of the learner's model.
        self._clone_losses: dict[int, float] = {}
        is_automatic = {"discriminators": discriminators == "auto", "reward": reward is None}
        #: The settings that the caller has not chosen. A resumed run takes them from its checkpoint.
        self._left_open = {
            name for name in vars(self._settings) if name not in self._given_arguments or is_automatic.get(name)
        }
        if discriminators == "auto":
            can_hold_out = any(len(lengths) > 1 for lengths in self._experts.episode_lengths)
            kind = "ensemble" if can_hold_out and any(map(has_pairs, roster.blocks)) else "whole"
            self._settings = replace(self._settings, discriminators=kind)
        self._build_trainer(seed)
        self._last_obs = roster.blank((self.num_envs,))
        self._episode_steps = np.zeros((self.num_envs, len(roster)), np.int64)
        self._length_check = LengthCheck(self._experts)

    @property
    def discriminators(self) -> str:
        """The kind in use: ``"whole"`` or ``"ensemble"``."""
        return self._settings.discriminators

    def reset(self) -> VecEnvObs:
        self._episode_steps[:] = 0
        return self._keep_observation(self._driver.reset(self._n_steps))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = self._scale.from_env(self._driver.from_env(actions))
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        step = self._driver.take_in(self.venv.step_wait(), self._n_steps + self.num_envs)
        self._episode_steps += self._last_obs[ACTING]
        # An env may go on reporting an agent that is dead already.
        ended = step.terminated & (self._episode_steps > 0) & self._trainer.imitates
        self._absorbing.add(self._last_obs[ACTING], ended)
        if ended.any() and not self._corrects_lengths():
            is_default = "reward" in self._left_open and self._settings.reward == "absorbing"
            self._length_check.add(self._episode_steps, ended, refuse=is_default)
        self._episode_steps[step.terminated | step.truncated] = 0

        self._trainer.add(self._last_obs | {ACTIONS: self._actions})
        steps_per_update = self._settings.steps_per_update or max(self.num_envs, _FEWEST_STEPS_PER_UPDATE)
        updates_so_far = self._n_steps // steps_per_update
        self._n_steps += self.num_envs
        for _ in range(updates_so_far, self._n_steps // steps_per_update):
            self._trainer.update(self._settings.batch_size, self._rng, self._n_steps)

        rewards = self.relabel(self._last_obs, self._actions, step.rewards)
        for info, agent_rewards, env_rewards in zip(step.infos, rewards, step.rewards, strict=True):
            info[REWARDS] = agent_rewards
            info[ENV_REWARDS] = env_rewards
        return self._keep_observation(step.new_obs), rewards.mean(axis=1), step.dones, list(step.infos)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        if seed is not None and self._settings.seed is None and not self._n_steps:
            self._build_trainer(seed)
        return super().seed(seed)

    def logging_callback(self) -> BaseCallback:
        """For SB3's own algorithms: ``learn(callback=env.logging_callback())`` logs the discriminators' metrics."""
        return _LoggingCallback(self)

    def save(self, path: File) -> None:
        """Write the settings, demonstrations and discriminators. A model's checkpoint holds the last by itself."""
        encoder = Encoder()
        trainer = self._trainer
        recent = {key: ring[: int(trainer.n_written)] for key, ring in trainer.recent.arrays.items()}
        data = {
            "team": self._driver.roster,
            "agents": self._demonstrations.by_agent(),
            "progress": self.state_dict(),
            "recent": {"steps": recent, "n_written": int(trainer.n_written)},
        }
        write_archive(path, _KIND, encoder.encode(data), encoder.arrays, {})

    @classmethod
    def load(cls, path: File, vec_env: Any, device: th.device | str = "auto") -> Self:
        """Wrap ``vec_env`` with the settings, demonstrations and discriminators that ``save`` wrote."""
        with read_archive(path, _KIND) as archive:
            data = Decoder(archive.array).decode(archive.data)
            demonstrations = Demonstrations(split(data["agents"]))
            state: Any = upgraded_learned_reward(data["progress"]) if archive.version == 1 else data["progress"]
        wrapper = cls(vec_env, demonstrations, device=device, **state["settings"])
        difference = data["team"].difference(wrapper._driver.roster)
        if difference is not None:
            raise ValueError(f"The env does not fit these discriminators: {difference}. Build it as it was before.")
        wrapper.load_state_dict(state)
        for key, steps in data["recent"]["steps"].items():
            wrapper._trainer.recent.arrays[key][: len(steps)] = steps
        wrapper._trainer.n_written[...] = data["recent"]["n_written"]
        return wrapper

    @th.no_grad()
    def relabel(self, observation: JointObservation, actions: np.ndarray, env_rewards: np.ndarray) -> np.ndarray:
        logits = self._trainer.forward(observation, actions)
        if self._settings.range_penalty:
            logits = logits - self._settings.range_penalty * batch_last(self._ranges.excess(observation), self._device)
        form = "logit" if self._settings.reward == "absorbing" else self._settings.reward
        imitation_rewards = imitation_reward(logits, form, self._trainer.neutral_logits).cpu().numpy().T
        if self._corrects_lengths():
            imitation_rewards = imitation_rewards - self._absorbing.logits()
        env_reward_weight = self._current(self._settings.env_reward_weight)
        mixed = np.where(observation[ACTING], imitation_rewards, 0) + env_reward_weight * env_rewards
        return np.where(self._trainer.imitates, mixed, env_rewards).astype(np.float32)

    def relabel_for(self, roster: Roster, sides: Sequence[Side]) -> RewardFunction:
        whole = self._driver.roster
        if "discriminators" in self._left_open and not self._n_steps and self._trainer.peers_across(sides):
            self._settings = replace(self._settings, discriminators="whole")
            self._build_trainer(self._seed)
        self._trainer.check_separable(sides)
        # The reverse of the model's view. The agents outside its first side are absent.
        view = AgentView(roster, [roster.agents], whole, sides[0])

        def relabel(observation: JointObservation, actions: np.ndarray, env_rewards: np.ndarray) -> np.ndarray:
            all_rewards = np.zeros((len(actions), len(whole)), env_rewards.dtype)
            all_rewards[:, view.model_indices] = env_rewards
            seen = view.observation(observation, with_state=False)
            return self.relabel(seen, view.actions(actions), all_rewards)[:, view.model_indices]

        return relabel

    def guide(self, learner: MultiAgentAlgorithm | SeveralModels) -> None:
        settings = self._settings
        weight = settings.cloning_weight
        if weight is None:
            weight = _CLONING_WEIGHT if settings.env_reward_weight == 0 else 0.0
        if not (weight or settings.cloning_steps):
            return  # Packing the demonstrations would be in vain.
        for number, (model, steps) in enumerate(steps_by_model(learner, self._demonstrations)):
            if settings.cloning_steps and model.has_new_actors():
                self._clone_losses[number] = fit_actors(model, steps, settings.cloning_steps)
                # The cloning term protects a clone too. Then the warm-up can stay random, which shows the
                # discriminators what the experts do better than chance.
                if not weight:
                    protect_clone(model)
            own_weight = weight
            if settings.cloning_weight is None and not callable(weight):
                own_weight = weight * _CLOSE_FIT / (_CLOSE_FIT + self._clone_losses.get(number, 0.0))
            if own_weight:
                model.updater.regularizer = CloningTerm(model, steps, partial(self._current, own_weight))

    def _corrects_lengths(self) -> bool:
        return self._settings.reward == "absorbing" and self._experts.knows_terminations

    def _current(self, weight: float | Schedule) -> float:
        if not callable(weight):
            return weight
        assert self._settings.schedule_steps is not None
        progress_remaining = max(0.0, 1 - self._n_steps / self._settings.schedule_steps)
        return weight(progress_remaining)

    def record_metrics(self, logger: Logger) -> None:
        if self._trainer.n_written:
            for name, value in self._trainer.measure(self._settings.batch_size).items():
                logger.record(f"gail/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        return {
            _DISCRIMINATORS: self._trainer.get_state(),
            "settings": vars(self._settings),
            "n_steps": self._n_steps,
            "clone_losses": list(self._clone_losses.items()),
            "terminations": self._absorbing.counts.copy(),
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._n_steps:
            return
        # The settings that the caller left open stay as the saved run had them, even if a new run would differ.
        self._settings = replace(self._settings, **{name: state["settings"][name] for name in self._left_open})
        self._build_trainer(self._settings.seed)
        self._trainer.set_state(state[_DISCRIMINATORS])
        self._absorbing.counts[...] = state["terminations"]
        self._n_steps = state["n_steps"]
        self._clone_losses = dict(state["clone_losses"])
        self._rng.bit_generator.state = state["rng"]

    def running_arrays(self) -> list[np.ndarray]:
        trainer = self._trainer
        return [*self._last_obs.values(), self._episode_steps, *trainer.recent.arrays.values(), trainer.n_written]

    def _build_trainer(self, seed: int | None) -> None:
        self._seed = seed
        self._rng = np.random.default_rng(None if seed is None else [seed, 1])
        groups = resolve_groups(self._driver.roster, self._settings.discriminator_groups, "discriminator_groups")
        self._absorbing = AbsorbingState(self._experts, groups, horizon=self._settings.buffer_size)
        # Initial weights are drawn from torch's global generator, which the user's own code must find unchanged.
        with th.random.fork_rng(devices=[]):
            th.default_generator.manual_seed(int(self._rng.integers(2**62)))
            trainer_class = DiscriminatorTrainer if self.discriminators == "whole" else CrossValidatedTrainer
            self._trainer = trainer_class(
                self._experts,
                groups,
                net_arch=self._settings.net_arch,
                learning_rate=self._settings.learning_rate,
                buffer_size=self._settings.buffer_size,
                device=self._device,
            )

    def _keep_observation(self, observation: VecEnvObs) -> VecEnvObs:
        """Keep a copy of ``observation``, to pair it with the next actions."""
        for key, array in self._driver.read(observation).items():
            self._last_obs[key][...] = array
        return observation


class _LoggingCallback(BaseCallback):
    def __init__(self, wrapper: GAILRewardWrapper) -> None:
        super().__init__()
        self._wrapper = wrapper

    def _on_rollout_end(self) -> None:
        self._wrapper.record_metrics(self.logger)

    def _on_step(self) -> bool:
        return True
