"""Saving and loading models."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_marl.agents import AgentID, Team
from sb3_marl.base.agent_weights import agent_weights, carry_actors, check_fit, fill
from sb3_marl.base.algorithm import TeamAlgorithm
from sb3_marl.base.policy import TeamPolicy
from sb3_marl.checks import check_choice, check_keys, keyword_defaults, listing
from sb3_marl.envs.contract import team_of
from sb3_marl.envs.worlds import Worlds
from sb3_marl.storage.archive import CheckedZip, CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.values import Decoder, Encoder, find_unsaved

_COUNTERS = ("num_timesteps", "_total_timesteps", "_episode_num", "_n_updates", "_current_progress_remaining")
_OPTIMIZER_OPTIONS = ("optimizer_class", "optimizer_kwargs", "weight_decay")
#: Constructor arguments that SB3 keeps under another name.
_ATTRIBUTES = {"stats_window_size": "_stats_window_size"}


class SavableAlgorithm(TeamAlgorithm):
    """A checkpoint holds the team, the constructor's arguments, the progress of training, and the tensors."""

    #: What a class among the settings must derive from, by setting.
    class_bases: ClassVar[dict[str, type]] = {"policy": TeamPolicy}
    #: What ``save`` can add on request.
    extras: ClassVar[tuple[str, ...]] = ()
    #: A batched task as it was saved, until ``learn`` takes it over.
    _saved_env: dict[str, Any] | None = None
    #: What a reward wrapper had learned, until the model gets an env.
    _saved_reward: dict[str, Any] | None = None

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write a checkpoint. If that fails, a previous file at ``path`` stays whole.

        :param path: a path, to which ``.zip`` is added if it is missing, or a file open for writing bytes.
        :param exclude: ``["critic"]`` keeps only what ``predict`` needs. A setting's name leaves that setting out.
        :param include: ``["replay_buffer"]`` adds the buffer, so that this one file resumes a run exactly.
        """
        exclude, include = _names(exclude), _names(include)
        for name in exclude:
            check_choice("exclude", name, ["critic", *self._setting_names(), *self._excluded_save_params()])
        for name in include:
            check_choice("include", name, self.extras)
        actors_only = "critic" in exclude or not self.policy.can_train
        data = {
            "algorithm": self.algorithm_name,
            "team": self.team,
            "masked_agents": [agent for agent in self.team.agents if agent in self.policy.masked_agents],
            "settings": {name: value for name, value in self._settings().items() if name not in exclude},
            "progress": None if actors_only else self._get_progress(),
            "extras": {name: self._get_extra(name) for name in include},
        }
        encoder = Encoder()
        encoded = encoder.encode(data)
        if encoder.unsaved:
            warnings.warn(
                f"A checkpoint holds no code, so it lacks the objects under {sorted(set(encoder.unsaved))}. "
                "Pass them to load() in custom_objects.",
                stacklevel=2,
            )
        tensors = {"policy": self._acting_state()} if actors_only else super().get_parameters()
        write_archive(path, "checkpoint", encoded, encoder.arrays, tensors)

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Open a checkpoint. No code from the file is run, and the global random generators are left alone.

        :param path: a path, with or without ``.zip``, or a file open for reading bytes.
        :param env: an env to go on training in. ``predict`` needs none. An entity policy also takes one with other
            numbers of agents and entities; only its actors carry over.
        :param device: where the networks go.
        :param custom_objects: replacements for settings, or for classes within them, by argument name.
        :param print_system_info: print the versions in use, and the one that wrote the file.
        :param force_reset: False goes on from the saved observation, for an env that is still in that episode.
        :param kwargs: settings to change, such as ``learning_rate``. ``policy_kwargs`` are merged into the saved ones.
        """
        model = cls(policy="MlpPolicy", env=None, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        check_keys(f"{cls.__name__}.load", kwargs, model._setting_names())
        replacements = {**(custom_objects or {}), **kwargs}
        if not isinstance(replacements.get("policy_kwargs", {}), Mapping):
            raise ValueError(
                f"policy_kwargs must be a dict of the options to change, not {replacements['policy_kwargs']!r}. "
                "Leave it out to keep the saved ones."
            )
        with read_archive(path, "checkpoint") as archive:
            if print_system_info:
                get_system_info()
                print(f"Saved by sb3_marl {archive.data['sb3_marl_version']}")
            saved = model._read(archive, replacements)
        model._restore(saved)
        if replacements.get("seed") is not None:
            model._saved_env = None
            model._seed_generators(model.seed)  # type: ignore[arg-type]
        if env is not None:
            env = model._wrap_env(env)
            if model.policy.reads_entities and (difference := model.team.difference(team_of(env))) is not None:
                if saved["extras"]:
                    warnings.warn(
                        f"Only the actors carry over to this env, and training starts anew: {difference}.", stacklevel=2
                    )
                return model._carried_to(env)
            model.set_env(env, force_reset)
            if model.seed is not None and model._last_obs is None:
                # Reproducible, and yet not a replay of the run's first episodes.
                model.env.seed(model.seed + model.num_timesteps)  # type: ignore[union-attr]
        return model

    def get_parameters(self) -> dict[str, dict]:
        """A copy of the networks', normalisers' and optimisers' state dicts."""
        return copy.deepcopy(super().get_parameters())

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take over parameters from ``get_parameters`` or from a checkpoint. If they do not fit, nothing changes.

        :param exact_match: False allows parameters to be missing.
        """
        if isinstance(load_path_or_dict, Mapping):
            parameters = copy.deepcopy(dict(load_path_or_dict))
        else:
            with read_archive(load_path_or_dict, "checkpoint") as archive:
                parameters, theirs = archive.tensors(), Decoder(archive.array).decode(archive.data["team"]).agents
            if theirs != self.team.agents and set(theirs) == set(self.team.agents):
                raise ValueError(
                    f"The file's agents come in the order {listing(theirs)}, so they would get each other's weights. "
                    "List possible_agents in that order."
                )
        before = self.get_parameters()
        try:
            if "policy" in parameters:
                check_fit(parameters["policy"], before["policy"], exact_match)
            super().set_parameters(parameters, exact_match, device)
        except (RuntimeError, ValueError, KeyError) as error:
            super().set_parameters(before)  # type: ignore[arg-type]
            raise ValueError(f"The parameters do not fit this model: {error}") from error

    def save_agent(self, path: File, agent: AgentID, network: str = "actor") -> None:
        """Write one agent's actor (with its observation statistics) or critic to a file of its own.

        :param network: ``"actor"`` or ``"critic"``.
        """
        state = {name: tensor.clone() for name, tensor in agent_weights(self.policy, agent, network)[0].items()}
        write_archive(path, "network", {"network": network}, {}, {"network": state})

    def load_agent(self, path: File, agent: AgentID) -> None:
        """Give ``agent`` the network from ``save_agent``. Agents that share that network get it too."""
        self.team.seat(agent)
        with read_archive(path, "network") as archive:
            saved, network = archive.tensors()["network"], archive.data["network"]
            try:
                fill(agent_weights(self.policy, agent, network), saved)
            except ValueError as error:
                raise CheckpointError(f"it does not fit agent {agent!r}: {str(error).rstrip('.')}") from None

    def _attach(self, worlds: Worlds) -> None:
        if self._saved_reward is not None and worlds.learned_reward is not None:
            worlds.learned_reward._resume(self._saved_reward)
        self._saved_reward = None
        super()._attach(worlds)

    def _acting_state(self) -> dict[str, th.Tensor]:
        """The state dict of a policy that was built by ``_setup_model`` alone and acts like this one."""
        state = self.policy.acting_actor.state_dict(prefix="actor.")
        if self.policy.normalizer is not None:
            state |= self.policy.normalizer.state_dict(prefix="normalizer.")
        return state

    def _carried_to(self, env: Any) -> Self:
        """A new model for another number of agents or entities, with these actors."""
        settings: dict[str, Any] = self._settings() | {"device": self.device, "_init_setup_model": False}
        model = type(self)(env=None, **settings)
        model._seed_generators(seed := int(self._rng.integers(2**31)))
        with th.random.fork_rng(devices=[]):
            th.default_generator.manual_seed(seed)
            model._start(env, seed_globally=False)
        if model.seed is not None:
            env.seed(seed)
        carry_actors(self.policy, model.policy)
        model._after_cloning()
        return model

    def _get_extra(self, name: str) -> Any:
        raise NotImplementedError

    def _set_extra(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def _setting_names(self) -> list[str]:
        names = [name for name in keyword_defaults(type(self)) if hasattr(self, _ATTRIBUTES.get(name, name))]
        return [name for name in names if name not in ("policy", "env", "device")]

    def _settings(self) -> dict[str, Any]:
        self._check_settings()
        settings = {
            name: getattr(self, _ATTRIBUTES.get(name, name)) for name in self._setting_names()
        } | self._built_from
        # With the defaults written out, a later release may change them and still open this file.
        settings["policy_kwargs"] = keyword_defaults(self.policy_class) | settings["policy_kwargs"]
        aliases = {policy_class: name for name, policy_class in self.policy_aliases.items()}
        return {"policy": aliases.get(self.policy_class, self.policy_class), **settings}

    def _get_progress(self) -> dict[str, Any]:
        episodes, learned = self.ep_info_buffer or (), self._worlds and self._worlds.learned_reward
        return {
            **{name.lstrip("_"): getattr(self, name) for name in _COUNTERS},
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state().numpy(),
            "last_observation": self._last_obs,
            "n_envs": getattr(self, "n_envs", None),
            "learned_reward": learned._get_progress() if learned else self._saved_reward,
            "episodes": {key: np.array([episode[key] for episode in episodes]) for key in ("r", "l", "agents")},
        }

    def _set_progress(self, progress: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, progress[name.lstrip("_")])
        self._rng.bit_generator.state = progress["rng"]
        self._generator.set_state(th.from_numpy(progress["generator"]))
        self._last_obs, self.n_envs = progress["last_observation"], progress["n_envs"]
        self._saved_reward = progress.get("learned_reward")
        episodes = progress["episodes"]
        entries = (dict(zip(episodes, values, strict=True)) for values in zip(*episodes.values(), strict=True))
        self.ep_info_buffer = deque(entries, maxlen=self._stats_window_size)
        self.ep_success_buffer = deque(maxlen=self._stats_window_size)

    def _read(self, archive: CheckedZip, replacements: Mapping[str, Any]) -> dict[str, Any]:
        """Adopt the file's settings, and return the rest of it."""
        data = archive.data
        if data["algorithm"] != self.algorithm_name:
            raise CheckpointError(
                f"it holds a {data['algorithm']} model, and not a {self.algorithm_name} one. "
                f"Use {data['algorithm']}.load, or sb3_marl.load for any algorithm"
            )
        decoder = Decoder(archive.array, replacements, self.class_bases)
        for name in ["policy", *self._setting_names()]:
            if name == "policy_kwargs" and isinstance(replacements.get(name), Mapping):
                given = replacements[name]
                kept = {key: item for key, item in data["settings"].get(name, {}).items() if key not in given}
                value = decoder.decode(kept, name) | dict(given)
            elif name in replacements:
                value = replacements[name]
            elif name in data["settings"]:
                value = decoder.decode(data["settings"][name], name)
            else:
                continue
            if name == "policy":
                self.policy_class = self._get_policy_from_name(value) if isinstance(value, str) else value
            else:
                setattr(self, _ATTRIBUTES.get(name, name), value)
        if unsaved := find_unsaved(self.policy_kwargs):
            raise CheckpointError(
                f"its {unsaved[0]} was {unsaved[1].description}, which a checkpoint cannot hold. "
                f"Pass custom_objects={{{unsaved[0]!r}: ...}}"
            )
        before, now = data["settings"].get("policy_kwargs", {}), Encoder().encode(self.policy_kwargs)
        same_optimizer = all(before.get(key) == now.get(key) for key in _OPTIMIZER_OPTIONS)
        saved = {key: decoder.decode(data[key]) for key in ("team", "progress", "extras")}
        saved["masked_agents"] = decoder.decode(data.get("masked_agents", []))
        return saved | {"tensors": archive.tensors(), "same_optimizer": same_optimizer}

    def _build_for(self, team: Team, with_critics: bool) -> None:
        """Networks for a file's weights to go into, without an env."""
        self._adopt(team)
        self._check_settings()
        self._seed_generators(np.random.SeedSequence(self.seed).generate_state(1)[0])
        with th.random.fork_rng(devices=[]):  # Networks draw their initial weights from the global generator.
            self._setup_model()
            if with_critics:
                self._setup_training()

    def _restore(self, saved: dict[str, Any]) -> None:
        self._build_for(saved["team"], with_critics=saved["progress"] is not None)
        try:
            if not saved["same_optimizer"]:
                saved["tensors"] = self.get_parameters() | {"policy": saved["tensors"]["policy"]}
            self.set_parameters(saved["tensors"])
            self.policy.masked_agents.update(saved["masked_agents"])
            if saved["progress"] is None:
                self._after_cloning()
            else:
                self._set_progress(saved["progress"])
            for name, value in saved["extras"].items():
                self._set_extra(name, value)
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise CheckpointError(f"The checkpoint's contents do not match its settings. {error}") from error


def _names(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
