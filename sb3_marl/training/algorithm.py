"""The base of every algorithm: a model, with SB3's ``predict``, ``save`` and ``load``."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch as th

from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.envs.as_roster import check_order_is_known, laid_out_as
from sb3_marl.envs.contract import roster_of
from sb3_marl.policies import agent_weights
from sb3_marl.policies.actor_module import ActorModule
from sb3_marl.policies.inputs import is_from_vec_env
from sb3_marl.policies.probabilities import action_probabilities
from sb3_marl.spaces.roster import AgentID
from sb3_marl.storage.archive import File
from sb3_marl.training import checkpoints
from sb3_marl.training.constructor_settings import constructor_settings
from sb3_marl.training.fleets.resizing import is_other_size, resizing
from sb3_marl.training.fleets.serving import fleet_asked
from sb3_marl.training.fleets.set_sizes import policy_for_sizes
from sb3_marl.training.fleets.stand_ins import checked_stand_ins
from sb3_marl.training.model import Model
from sb3_marl.training.subclasses.constructors import install_constructor
from sb3_marl.training.subclasses.sb3_hooks import warn_of_dead_hooks
from sb3_marl.training.summary import describe
from sb3_marl.utils.settings import settings_table


class MultiAgentAlgorithm(Model):
    """What all algorithms have in common. ``Trainable`` has ``learn``, and ``Model`` the settings and the parts."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        warn_of_dead_hooks(cls)
        if MultiAgentAlgorithm not in cls.__bases__ and not hasattr(cls, "algorithm_name"):
            cls.algorithm_name = cls.__name__
        cls.SETTINGS = settings_table(cls)
        install_constructor(cls, Model, cls.SETTINGS)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Choose actions. Each agent acts from its own observation, and from the messages of those in this call.

        :param observation: ``{agent: observation}`` for any of the agents, single or batched; or what a
            ``make_vec_env`` env returned; or, for a Gymnasium env, its observation. A shared actor also serves
            further agents of its role. A Sequence or a Graph may have any size.
        :param state: what the last call returned, or None at first. Policies without LSTMs return it as it is.
        :param episode_start: for each env copy, whether all agents forget that state; or ``{agent: flags}``.
        :param deterministic: take the likeliest action and not a sample. No action noise is ever added.
        :param action_masks: ``{agent: mask}``, for envs that put their masks in ``info``.
        :return: the actions, in the form that goes with ``observation``, and the next state.
        """
        policy = policy_for_sizes(self, observation, action_masks)
        fleet = fleet_asked(self, policy, observation, state, episode_start, action_masks)
        if fleet is not None:
            return fleet.predict(observation, state, episode_start, deterministic, action_masks)
        if is_from_vec_env(self.roster, observation):
            check_order_is_known(self.roster, self.env, observation)
        return policy.predict(observation, state, episode_start, deterministic, action_masks)

    def action_probabilities(
        self, observation: Any, state: Any = None, episode_start: Any = None, action_masks: Any = None
    ) -> Any:
        """The probabilities with which ``predict(..., deterministic=False)`` samples discrete actions.

        The arguments are those of ``predict``, which gives an LSTM's next state.

        :return: ``{agent: probabilities}``, with one for each option on the last axis; for a Gymnasium env, the bare
            array. The choices of a MultiDiscrete or Dict action lie end to end, as in its mask, and each sums to 1.
            Continuous values have no entries, and a call for those alone is an error.
        """
        policy = policy_for_sizes(self, observation, action_masks)
        fleet = fleet_asked(self, policy, observation, state, episode_start, action_masks)
        if fleet is not None:
            return fleet.action_probabilities(observation, state, episode_start, action_masks)
        if is_from_vec_env(self.roster, observation):
            check_order_is_known(self.roster, self.env, observation)
        return action_probabilities(policy, observation, state, episode_start, action_masks)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another env with the same spaces. The number of copies may differ.

        So may the number of agents that share an actor, and an entity policy's numbers of entities. The model is then
        built anew, as a warm start: critics that depend on those numbers are new, and stored steps are dropped.

        :param env: anything that the constructor takes.
        :param force_reset: False goes on from the last observation, for an env that is in the middle of that episode.
        """
        if isinstance(env, Demonstrations):
            self._take_logs(env)
            return
        venv = laid_out_as(self.roster, self._wrap_env(env))
        roster = roster_of(venv)
        if is_other_size(self.policy, roster):
            with resizing(self, roster):
                super().set_env(laid_out_as(self.roster, venv))
        else:
            super().set_env(venv, force_reset or venv is not env)

    def get_settings(self) -> dict[str, Any]:
        """All settings as they are now. ``type(model)(policy, env, **settings)`` builds an equal model."""
        return constructor_settings(self)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write a checkpoint. If that fails, a previous file at ``path`` stays whole.

        In a distributed run only rank 0 writes. With ``include``, it writes every rank's buffer, so all must call this.

        :param path: a path, to which ``.zip`` is added if it is missing, or a file open for writing bytes.
        :param exclude: ``["critic"]`` keeps only what ``predict`` needs. ``["replay_buffer"]`` or
            ``["rollout_buffer"]`` leaves out the latest steps, and a setting's name that setting.
        :param include: ``["replay_buffer"]`` adds the whole buffer, and not only logs and the newest 32 MiB.
        """
        checkpoints.save(self, path, exclude, include)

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

        :param path: a path, with or without ``.zip``, ``hf://owner/name``, or a file open for reading bytes.
        :param env: an env to go on training in. ``predict`` needs none. As in ``set_env``, it may have other
            numbers of agents.
        :param device: where the networks go.
        :param custom_objects: replacements for settings, or for classes within them, by argument name.
        :param print_system_info: print the versions in use, and the one that wrote the file.
        :param force_reset: False goes on from the saved observation, for an env that is still in that episode.
        :param kwargs: settings to change, such as ``learning_rate``. ``policy_kwargs`` are merged into the saved ones.
            With ``distributed=True``, all ranks must call this, and they get the file from rank 0.
        """
        return checkpoints.load(cls, path, env, device, custom_objects, print_system_info, force_reset, kwargs)

    def get_parameters(self) -> dict[str, dict]:
        """A copy of the networks', normalisers' and optimisers' state dicts."""
        return copy.deepcopy(super().get_parameters())

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take over parameters from ``get_parameters`` or from a checkpoint. If they do not fit, nothing changes.

        :param exact_match: False allows parameters to be missing.
        """
        self._before_new_weights()
        checkpoints.set_parameters(self, load_path_or_dict, exact_match)

    def save_agent(self, path: File, agent: AgentID, network: str = "actor") -> None:
        """Write one agent's actor (with its observation statistics) or critic to a file of its own.

        :param network: ``"actor"`` or ``"critic"``.
        """
        agent_weights.save_agent(self.policy, path, agent, network)

    def load_agent(self, path: File, agent: AgentID) -> None:
        """Give ``agent`` the network from ``save_agent``. Agents that share that network get it too."""
        self._before_new_weights()
        agent_weights.load_agent(self.policy, path, agent)

    def actor_module(self, agent: AgentID = None) -> ActorModule:
        """A copy of one agent's actor as an ordinary torch module, which acts as deterministic ``predict`` does.

        Call it as ``module(observation, state=None, action_mask=None)``, with tensors that have the batch first. It
        returns the env's actions, or with an LSTM ``(actions, next_state)``.

        :param agent: its id. A model of one agent needs none.
        """
        agent_weights.require_decentralized(self.policy)
        stand_in = None if agent is None else checked_stand_ins(self.policy, [agent])[agent]
        return ActorModule(self.policy, stand_in)

    def __repr__(self) -> str:
        if not hasattr(self, "policy"):
            return f"{type(self).__name__}, not built yet"
        title = f"{type(self).__name__} with {type(self.policy).__name__}, after {self.num_timesteps:,} timesteps"
        return f"{title}\n{describe(self.policy)}"
