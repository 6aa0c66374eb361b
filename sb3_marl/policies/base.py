"""The base policy: observations in, env-ready actions out, for one agent or a whole ``VecEnv``."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.backends.arrays.policy import ArrayPolicy, is_watched, joined_actions
from sb3_marl.backends.threads import LARGE_WORK, multiply_adds_per_sample, threads_for
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.custom import module_spec
from sb3_marl.networks.entities.hiding import BlankHidden, visibility_columns
from sb3_marl.networks.extractors import ImageExtractor, RawMoments, extractor_space
from sb3_marl.networks.grids import GridExtractor, GridMoments, find_grids
from sb3_marl.networks.heads import Head, cloning_losses
from sb3_marl.networks.layers import MASKED, LayerStyle
from sb3_marl.networks.normalizers import Moments, ObservationNormalizer, plain_moments
from sb3_marl.networks.sizes import check_weights_fit, mlp_weights
from sb3_marl.networks.stacks import EncoderFactory, join
from sb3_marl.policies import notices
from sb3_marl.policies.inputs import PredictInput, memory_from
from sb3_marl.policies.sb3_options import without_sb3_options
from sb3_marl.spaces.action_scale import ActionScale
from sb3_marl.spaces.groups import CriticScope, Group
from sb3_marl.spaces.roster import ACTING, AgentID, Block, JointObservation, Roster
from sb3_marl.spaces.tensors import Memory, Observations, observation_tensors
from sb3_marl.utils.flags import all_set
from sb3_marl.utils.validation import check_count, check_flag, check_keys, check_subclass, keyword_defaults

_DEFAULT_WIDTHS = (64, 64)
#: Hidden widths for actors and critics alike, or for each by its key.
NetArch = Sequence[int] | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Sharing:
    """``policy_groups``, ``critic_groups`` and ``critic_scope``, resolved for a roster."""

    actors: list[Group]
    critics: list[Group]
    scopes: list[CriticScope]

    @property
    def uses_state(self) -> bool:
        return any(scope.uses_state for scope in self.scopes)


class MultiAgentPolicy(BasePolicy):
    """Every agent's networks. Only the actors exist until the algorithm's ``build_networks`` adds the rest.

    :param net_arch: The hidden layers' widths: a list, or ``{"pi": [...], "qf": [...]}`` for actors and critics apart.
        ``"vf"`` means the same as ``"qf"``.
    :param activation_fn: The class of the activation after each hidden layer. It must have no weights.
    :param layer_norm: Puts LayerNorm after each hidden layer.
    :param agent_index: Tells a shared actor which agent it acts for. A shared critic is always told.
    :param normalize_observations: Standardises Box observations with running statistics, which are saved with the
        model. None does so too, except that a ``features_extractor_class`` gets them raw, as in SB3.
    :param blank_hidden_entities: A policy that flattens its observations gets zeros for the entities that a
        ``<set>_mask`` hides.
    :param features_extractor_class: An SB3 features extractor. Each actor and each critic gets one of its own.
    :param features_extractor_kwargs: The features extractor's arguments, such as ``cnn_output_dim`` for the built-in
        CNNs.
    :param actor_class: A torch module of your own, in place of the actors' hidden and output layers. Each group gets
        one, built as ``actor_class(n_inputs, n_outputs, **actor_kwargs)``, which maps a batch of inputs to outputs.
    :param actor_kwargs: Further arguments of ``actor_class``.
    :param optimizer_class: The optimiser. It must treat every weight on its own, as Adam and SGD do.
    :param optimizer_kwargs: The optimiser's arguments, such as ``weight_decay`` for an L2 penalty. As in SB3,
        Adam's ``eps`` is 1e-5 in the on-policy algorithms.
    """

    #: What becomes of images: flattened, or run through a CNN where there are any, or required.
    images: ClassVar[Literal["flatten", "cnn", "required"]] = "flatten"
    #: Whether it obeys entities' masks, with weights that also fit other numbers of them.
    reads_entities: ClassVar[bool] = False
    #: Whether every group of actors is a module of its own in ``actor.networks``, which can have its own optimiser.
    #: Otherwise groups of equal shape run as one, which is faster.
    separate_actors: ClassVar[bool] = False
    #: What scales the critics' values, if anything does.
    value_moments: Any
    #: Whether a critic's input joins the features of all agents in its scope.
    concatenates_agents = False
    #: The number of critics for each agent.
    n_critics = 0
    _batch_norm = False
    _adam_eps = 1e-8

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        net_arch: NetArch | None = _DEFAULT_WIDTHS,
        activation_fn: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        agent_index: bool = False,
        normalize_observations: bool | None = None,
        blank_hidden_entities: bool = True,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        actor_class: type[nn.Module] | None = None,
        actor_kwargs: dict[str, Any] | None = None,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        check_keys("policy_kwargs", without_sb3_options(unknown), keyword_defaults(type(self)))
        check_flag("agent_index", agent_index)
        if normalize_observations is not None:
            check_flag("normalize_observations", normalize_observations)
        check_flag("blank_hidden_entities", blank_hidden_entities)
        check_subclass("features_extractor_class", features_extractor_class or FlattenExtractor, BaseFeaturesExtractor)
        check_subclass("optimizer_class", optimizer_class, th.optim.Optimizer)
        super().__init__(
            roster.observation_space,
            roster.action_space,
            features_extractor_class or ImageExtractor,
            features_extractor_kwargs,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        self.roster = roster
        self.sharing = sharing
        self._uses_state = sharing.uses_state
        self._scale = ActionScale(roster)
        self._device = th.device("cpu")

        self._custom_extractor = features_extractor_class is not None
        has_images = any(_has_images(block) for block in roster.blocks)
        # Beside an image, a grid is flattened: saved weights depend on that.
        self._reads_grids = self.images == "required" and not (self._custom_extractor or has_images)
        if self._reads_grids and not any(find_grids(block.observation) for block in roster.blocks):
            raise ValueError(
                f"{type(self).__name__} needs images or grids (a Box with two or three axes), but agent "
                f"{roster.agents[0]!r} observes {roster.blocks[0].observation.frame.space}. Use MlpPolicy or "
                "MlpLstmPolicy, or pass a features_extractor_class."
            )
        #: For each block, what blanks its hidden entities. None if there are none, or the networks read the masks.
        self.blank_hidden = None
        hides_entities = any((visibility_columns(block.observation) >= 0).any() for block in roster.blocks)
        if blank_hidden_entities and hides_entities and not (self.reads_entities or self._custom_extractor):
            self.blank_hidden = nn.ModuleList(BlankHidden(block.observation) for block in roster.blocks)
        self._keeps_raw = self._custom_extractor and normalize_observations is None
        self.normalizer = None
        if normalize_observations is not False:
            self.normalizer = ObservationNormalizer(roster, sharing.actors, self._uses_state, self.make_moments)

        self._actor_widths, self.critic_widths = _split_net_arch(_DEFAULT_WIDTHS if net_arch is None else net_arch)
        self._custom_actor = module_spec("actor", actor_class, actor_kwargs)
        self._check_size()
        self._style = LayerStyle(activation_fn, layer_norm, self._batch_norm)
        self._indexed = agent_index
        self.actor: Actors = self.make_actors()
        self.rnn_size: int = self.actor.rnn_size
        self.can_train = False
        #: The agents whose env has forbidden actions during training, through masks outside their observations.
        self.masked_agents: set[AgentID] = set()
        self._forgotten_state = notices.ForgottenState()
        #: Multiply-adds per sample, by which the number of threads is chosen.
        self._acting_cost = multiply_adds_per_sample(self.actor)
        self.training_cost = self._acting_cost
        #: By the actors that it runs, or None for those that cannot run in NumPy.
        self._array_policies: dict[Actors, ArrayPolicy | None] = {}

    def act(
        self,
        observation: JointObservation,
        rnn_state: tuple[np.ndarray, ...],
        *,
        sample: bool,
        generator: th.Generator | None = None,
        with_critics: bool = False,
    ) -> tuple[np.ndarray, dict[str, np.ndarray], tuple[np.ndarray, ...]]:
        """The joint actions in [-1, 1], the extras by name, and the next RNN state."""
        if not (rnn_state and rnn_state[0].size):
            return self.scaled_actions(observation, sample, generator), {}, rnn_state
        memory = self.recall(rnn_state, None, len(rnn_state[0]), rnn_state[0].shape[2])
        if with_critics:
            self.advance_other_lstms(observation, memory)
        return self.scaled_actions(observation, sample, generator, memory), {}, (memory.next_state(),)

    def initial_rnn_state(self, n_envs: int, with_critics: bool = False) -> tuple[np.ndarray, ...]:
        sizes = self.rnn_sizes if with_critics else (self.rnn_size,)
        return tuple(np.zeros((n_envs, len(self.roster), size), np.float32) for size in sizes) if any(sizes) else ()

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        return keyword_defaults(cls)

    @abstractmethod
    def _act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        """Actions for normalised observations: per block, ``[agents, action size, batch]`` with values in [-1, 1]."""

    def act_on_arrays(self, outputs: ArrayOutputs, sample: bool, generator: th.Generator | None) -> np.ndarray:
        """What ``act`` makes of one block's outputs, for actors that run in NumPy. Only built-in policies have it."""
        raise NotImplementedError

    def start_training(self) -> None:
        """The algorithm calls this once it has added its networks."""
        self.can_train = True
        self.training_cost = multiply_adds_per_sample(self)

    def require_critics(self) -> None:
        if not self.can_train:
            raise ValueError("This model was saved with exclude=['critic'], so it has no critics to ask.")

    def acting_state(self) -> dict[str, th.Tensor]:
        """The state dict of a policy that holds only actors, and acts like this one."""
        state = self.acting_actor.state_dict(prefix="actor.")
        if self.normalizer is not None:
            state |= self.normalizer.state_dict(prefix="normalizer.")
        return state

    def to_reward_units(self, values: th.Tensor) -> th.Tensor:
        """Convert values from the critics' units to the env's."""
        return values if self.value_moments is None else self.value_moments.unnormalized(values)

    @property
    def has_lstms(self) -> bool:
        """Whether any network has a memory, or will have once the critics are built."""
        return self.rnn_size > 0

    @property
    def acting_actor(self) -> Actors:
        """The actors that ``predict`` uses."""
        return self.actor

    def copies_of(self, kind: str) -> list[Any]:
        """The ``"actor"`` or ``"critic"`` networks, and their targets."""
        return [getattr(self, name) for name in (kind, f"{kind}_target") if hasattr(self, name)]

    def cloning_losses(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """``[agents, batch]``: how far the actors are from choosing these actions."""
        losses = []
        by_block = self.actor(observations, training=True)
        for block, outputs, wanted in zip(self.roster.blocks, by_block, actions, strict=True):
            layout = block.action
            values = outputs[:, : layout.n_continuous]
            logits = outputs[:, layout.n_continuous : layout.width]
            mask = observations.masks[block.index]
            if mask is not None:
                # A forbidden action says nothing of the expert's taste. One that it took anyway must stay possible.
                logits = th.where(mask | (wanted[:, layout.n_continuous :] > 0), logits, MASKED)
            losses.append(cloning_losses(layout, values.tanh() if self.squash_output else values, logits, wanted))
        return join(losses)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        inputs = PredictInput(self.roster, observation, action_masks)
        if not inputs.agents:
            return {}, state
        inputs.require_masks(self.masked_agents)
        if not self.rnn_size and inputs.asks_for_one:
            return inputs.lone_action(self._action_of(inputs.agents[0], inputs.observation, deterministic)), state
        if not self.rnn_size:
            return inputs.actions(self.joint_actions(inputs.observation, deterministic)), state
        self._forgotten_state.check(inputs.agents[0], state, episode_start)
        memory = self.recall(state, episode_start, len(inputs.observation[ACTING]), self.rnn_size)
        actions = self.joint_actions(inputs.observation, deterministic, memory)
        return inputs.actions(actions), (memory.next_state(),)

    def warn_of_large_critics(self) -> None:
        """Call this before the critics are built, since that may itself take long."""
        if self.concatenates_agents:
            scopes = [self.sharing.scopes[group[0]] for group in self.sharing.critics]
            first_width = self.critic_widths[0] if self.critic_widths else 1
            notices.warn_of_large_critics(self.roster, scopes, self.actor.feature_widths(), first_width)

    def note_masks(self, observation: JointObservation) -> None:
        """Remember whose actions the env restricts, so that ``predict`` can tell when a mask is forgotten."""
        for block in self.roster.blocks:
            if block.mask_key is None or block.observation.has_mask or self.masked_agents.issuperset(block.agents):
                continue
            masks = observation[block.mask_key]
            if not all_set(masks):
                restricted = (~masks.all(axis=2) & observation[ACTING][:, block.rows]).any(axis=0)
                self.masked_agents.update(block.agents[index] for index in np.flatnonzero(restricted))

    def recall(self, state: object, episode_start: Any, n_copies: int, size: int, part: int = 0) -> Memory:
        """The LSTMs' memory, from ``predict``'s arguments ``state`` and ``episode_start``.

        :param part: which array of ``state`` to read: 0 for the actors', and 1 for the critics'.
        """
        return memory_from(self.roster, state, episode_start, (n_copies, len(self.roster), size), part, self._device)

    def joint_actions(
        self, observation: JointObservation, deterministic: bool, memory: Memory | None = None
    ) -> np.ndarray:
        """``scaled_actions``, in the env's units."""
        with threads_for(self._acting_cost * len(observation[ACTING])):
            return self._scale.to_env(self.scaled_actions(observation, not deterministic, memory=memory))

    def scaled_actions(
        self,
        observation: JointObservation,
        sample: bool,
        generator: th.Generator | None = None,
        memory: Memory | None = None,
    ) -> np.ndarray:
        """Everyone's actions, ``[batch, joint action]``, with continuous values in [-1, 1]."""
        arrays = self.array_policy(observation)
        if arrays is None:
            observations = observation_tensors(self.roster, observation, self._device, memory=memory)
            with th.inference_mode():
                by_block = self._act(self.normalized(observations), sample, generator)
            return joined_actions([part.cpu().numpy() for part in by_block])
        outputs = arrays.outputs(observation, arrays.vectors(observation))
        return joined_actions([self.act_on_arrays(part, sample, generator) for part in outputs])

    def _action_of(self, agent: AgentID, observation: JointObservation, deterministic: bool) -> np.ndarray:
        """``[batch, action]`` in the env's units. With plain MLPs, no other agent's actor runs."""
        columns = self.roster.columns_of(agent)
        arrays = self.array_policy(observation)
        if arrays is None:
            return self.joint_actions(observation, deterministic)[:, columns]
        outputs = arrays.outputs_of(observation, *self.roster.locate(agent))
        return self._scale.to_env(self.act_on_arrays(outputs, not deterministic, None)[0].T, columns)

    def array_policy(self, observation: JointObservation) -> ArrayPolicy | None:
        """What acts on this observation in NumPy. None if that is work for torch."""
        actors = self.acting_actor
        is_large = self._acting_cost * len(observation[ACTING]) >= LARGE_WORK
        if self._device.type != "cpu" or is_large or is_watched(actors):
            return None
        if actors not in self._array_policies:
            self._array_policies[actors] = ArrayPolicy(self) if ArrayPolicy.can_run(self) else None
        return self._array_policies[actors]

    def tensors(self, observation: JointObservation) -> Observations:
        """The observation as raw tensors, with the state if a critic reads it."""
        return observation_tensors(self.roster, observation, self._device, self._uses_state)

    def normalized(self, observations: Observations) -> Observations:
        normalizer = self.normalizer
        normalized = observations if normalizer is None else normalizer.forward(observations)
        if self.blank_hidden is None:
            return normalized
        by_block = zip(self.blank_hidden, normalized.vectors, observations.vectors, strict=True)
        return normalized._replace(vectors=[blank(vectors, raw) for blank, vectors, raw in by_block])

    def with_own_masks(self, observation: JointObservation) -> JointObservation:
        """The observation, with the action masks that the policy itself adds to the env's."""
        return observation

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Joint actions from [-1, 1] to the env's units. Choices are left alone."""
        return self._scale.to_env(scaled_action)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self._scale.from_env(action)

    def head(self) -> Head:
        """How the actors end."""
        return Head()

    def encoder_factory(self, kind: str) -> EncoderFactory:
        """How the ``"actor"`` or the ``"critic"`` networks get their features."""
        return EncoderFactory(self.make_extractor)

    def make_actors(self) -> Actors:
        return Actors(
            self.roster,
            self.sharing.actors,
            self._custom_actor or self._actor_widths,
            self.encoder_factory("actor"),
            self._style,
            self._indexed,
            self.head(),
            separate=self.separate_actors,
        )

    def make_moments(self, group_of_agent: Sequence[int], block: Block) -> Moments:
        if self._keeps_raw:
            return RawMoments(group_of_agent, block.observation)
        if self._reads_grids and find_grids(block.observation):
            return GridMoments(group_of_agent, block.observation, self.features_extractor_kwargs.get("channels_first"))
        return plain_moments(group_of_agent, block)

    def make_extractor(self, block: Block) -> nn.Module | None:
        if self._reads_grids and find_grids(block.observation):
            return GridExtractor(block.observation, **self.features_extractor_kwargs)
        if not (self._custom_extractor or (self.images != "flatten" and _has_images(block))):
            return None
        return self.features_extractor_class(extractor_space(block.observation), **self.features_extractor_kwargs)

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        return [{"params": list(network.parameters())}]

    def make_optimizer(self, network: nn.Module) -> th.optim.Optimizer:
        """An optimiser for ``network``. The algorithm sets its learning rate before every update."""
        kwargs: dict[str, Any] = {"lr": 1e-3, **self.optimizer_kwargs}
        if issubclass(self.optimizer_class, th.optim.Adam | th.optim.AdamW):
            kwargs.setdefault("eps", self._adam_eps)
        fusable = self.optimizer_class is th.optim.Adam and not {"foreach", "fused"} & kwargs.keys()
        optimizer_class = FusedAdam if fusable else self.optimizer_class
        return optimizer_class(self.parameter_groups(network), **kwargs)

    def _check_size(self) -> None:
        """Count the layers of ``net_arch`` in all networks together. Each layer also checks itself when it is built."""
        n_weights = len(self.sharing.actors) * mlp_weights(self._actor_widths)
        # A critic ends in one value.
        n_weights += self.n_critics * len(self.sharing.critics) * mlp_weights([*self.critic_widths, 1])
        fix = "Lower net_arch or n_critics" if self.n_critics > 1 else "Lower net_arch"
        check_weights_fit(n_weights, "The hidden layers", f"{fix}, or share networks with policy_groups.")

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> Self:
        """Remember the device whenever the module moves; looking it up would cost a tenth of ``predict``."""
        super()._apply(fn, recurse)
        self._device = self.device
        return self

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        """SB3's tensor interface, for a batch of ``VecEnv`` observations."""
        arrays = {key: tensor.cpu().numpy() for key, tensor in observation.items()}
        return th.as_tensor(self.predict(arrays, deterministic=deterministic)[0], device=self._device)

    def save(self, path: str) -> NoReturn:
        raise TypeError(
            "SB3's policy files are pickles. Use model.save(path, exclude=['critic']) for the actors alone."
        )

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> NoReturn:
        raise TypeError("SB3's policy files are pickles, which can run code. Use sb3_marl.load(path).policy.")


def _has_images(block: Block) -> bool:
    return bool(block.observation.image_shapes)


def _split_net_arch(net_arch: NetArch) -> tuple[list[int], list[int]]:
    """The actors' hidden widths, and the critics'."""
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], Mapping):
        net_arch = net_arch[0]  # SB3 also takes its dict within a list.
    actor: object = net_arch
    critic: object = net_arch
    if isinstance(net_arch, Mapping) and set(net_arch) in ({"pi", "qf"}, {"pi", "vf"}):
        actor = net_arch["pi"]
        critic = net_arch["qf"] if "qf" in net_arch else net_arch["vf"]
    if not (isinstance(actor, list | tuple) and isinstance(critic, list | tuple)):
        raise ValueError(f"net_arch must be a list of widths, or {{'pi': [...], 'qf': [...]}}, not {net_arch!r}.")
    return _checked_widths(actor), _checked_widths(critic)


def _checked_widths(widths: Sequence[object]) -> list[int]:
    return [check_count("A width in net_arch", width) for width in widths]
