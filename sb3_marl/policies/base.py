"""The base policy: an encoder, actors and a head, which take observations to actions for one agent or a ``VecEnv``."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_marl.backends.acting.backend import KernelActing
from sb3_marl.backends.adam import FusedAdam
from sb3_marl.backends.rollouts import Acted, Choice, Request, RnnState, RolloutBackend, TorchActing
from sb3_marl.backends.threads import multiply_adds_per_sample
from sb3_marl.messages.channel import MESSAGE_DRAWS, Channel
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.custom import module_spec
from sb3_marl.networks.extractors import ImageExtractor
from sb3_marl.networks.heads import GREEDY, Exploration, Head
from sb3_marl.networks.layers import LayerStyle, join
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.sizes import check_weights_fit, mlp_weights
from sb3_marl.networks.stacks import Encoded, EncoderFactory
from sb3_marl.policies import notices
from sb3_marl.policies.inputs import PredictInput
from sb3_marl.policies.options import PolicyOptions, split_net_arch
from sb3_marl.policies.packing import why_network_forbids_packing, why_sharing_forbids_packing
from sb3_marl.spaces.groups import CriticScope, Sharing
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster, all_set
from sb3_marl.spaces.tensors import ActionScale, Observations, RnnSequence, observation_tensors
from sb3_marl.utils.settings import settings_table


class ActorPass(NamedTuple):
    """What the actors have made of one step. Lists but ``encoded`` have one entry per block."""

    #: Normalised, with the actors' RNN state.
    observations: Observations
    encoded: list[Encoded]
    outputs: list[th.Tensor]
    actions: list[th.Tensor]
    #: ``[all agents, size, envs]``, or None if the actors have no LSTM.
    next_state: th.Tensor | None


class MultiAgentPolicy(PolicyOptions, BasePolicy):
    """Every agent's networks. Only the actors exist until the algorithm's ``build_networks`` adds the rest.

    :param given: the ``policy_kwargs``, which are the settings of this class and of its encoder.
    """

    #: What ``make_actors`` builds. A subclass of ``Actors`` may let agents read from each other.
    actors_class: type[Actors] = Actors
    #: Whether every group of actors is a module of its own in ``actor.networks``, which can have its own optimiser.
    #: Otherwise groups of equal shape run as one, which is faster.
    separate_actors: ClassVar[bool] = False
    #: The names of the extras that ``run_critics`` gives. A subclass that adds one lists it, and so acts in torch.
    extras: tuple[str, ...] = ()
    #: How a Q head samples unless ``act`` is told otherwise, and so in ``predict``.
    exploration = GREEDY
    #: The roster to build networks for. With messages, its observations lack the flags of neighbours.
    network_roster: Roster
    #: What scales the critics' values, if anything does.
    value_moments: Any
    #: The widths of the arrays of RNN state that ``act`` takes with ``with_critics``.
    rnn_sizes: tuple[int, ...]
    _adam_eps = 1e-8
    _device_marker: th.Tensor

    def __init__(self, roster: Roster, sharing: Sharing, **given: Any) -> None:
        values = self.checked_options(given)
        #: Who hears whose messages, if the actors send any.
        self.channel = Channel.from_options(roster, sharing, values)
        self.reads_neighbors = self.channel is not None and self.channel.reads_neighbors
        self.network_roster = roster if self.channel is None else self.channel.network_roster
        self._encoder = self.encoder_class(self.network_roster, values)
        extractor_class = self._encoder.features_extractor_class or ImageExtractor
        super().__init__(
            roster.observation_space, roster.action_space, extractor_class, values["features_extractor_kwargs"]
        )
        for name in settings_table(type(self)):
            setattr(self, name, values[name])
        self.roster = roster
        self.sharing = sharing
        self.uses_state = sharing.uses_state
        #: Whether it obeys entities' masks, with weights that also fit other numbers of them.
        self.reads_entities = self._encoder.reads_entities
        self._scale = ActionScale(roster)
        self.register_buffer("_device_marker", th.zeros(0, dtype=th.bool), persistent=False)

        self.blank_hidden = self._encoder.make_blanks()
        self.normalizer: ObservationNormalizer | None = None
        if self._encoder.normalize_observations is not False:
            make_normalizer = ObservationNormalizer if self.channel is None else self.channel.make_normalizer
            make_moments = self._encoder.make_moments
            self.normalizer = make_normalizer(self.network_roster, sharing.actors, self.uses_state, make_moments)

        self._actor_widths, self.critic_widths = split_net_arch(self.net_arch)
        self._custom_actor = module_spec("actor", self.actor_class, self.actor_kwargs)
        self._custom_critic = module_spec("critic", self.critic_class, self.critic_kwargs)
        if self._custom_critic and self.pooled_critic:
            raise ValueError("pooled_critic shapes the built-in critic. With critic_class, drop it.")
        self._check_size()
        self._style = LayerStyle(self.activation_fn, self.layer_norm, self.batch_norm)
        #: Its name leaves ``head`` free for a network that an algorithm adds.
        self.action_head = replace(self.make_head(), small=True) if self.reads_entities else self.make_head()
        self._squash_output = self.action_head.squash
        self.rnn_sizes = ()
        if self.extras and self.message_loss:
            self.extras = (*self.extras, MESSAGE_DRAWS)
        self.actor: Actors = self.make_actors()
        #: The width of the actors' RNN state, or 0.
        self.rnn_size: int = self.actor.rnn_size
        self._is_decentralized = self.actor.decentralized
        self.can_train = False
        #: The agents whose env has forbidden actions during training, through masks outside their observations.
        self.masked_agents: set[AgentID] = set()
        self.forgotten_state = notices.ForgottenState()
        #: Multiply-adds per sample, by which the number of threads is chosen.
        self.acting_cost = multiply_adds_per_sample(self.actor)
        self.training_cost = self.acting_cost
        #: The ways to act, fastest first. The first would pass over a subclass's own version of these methods.
        self.backends: list[RolloutBackend] = [TorchActing()]
        if all(getattr(type(self), name) is getattr(MultiAgentPolicy, name) for name in ("choose", "normalized")):
            self.backends.insert(0, KernelActing())

    # Acting.

    def act(
        self,
        observation: JointObservation,
        rnn_state: RnnState,
        *,
        sample: bool,
        generator: th.Generator | None = None,
        with_critics: bool = False,
        exploration: Exploration | None = None,
        only: AgentID | None = None,
        lose_messages: bool = False,
    ) -> Acted:
        """Choose everyone's actions in a batch of envs. Training, ``predict`` and fixed players all call this.

        :param rnn_state: from ``initial_rnn_state`` or the last call, with zeros where an episode starts. It is left
            unchanged.
        :param sample: False takes the likeliest actions.
        :param with_critics: also run what training needs of a step: the critics' LSTMs, and the ``extras``.
        :param exploration: for a Q head, in place of ``self.exploration``.
        :param only: the one agent whose action is needed. The actions are then its columns alone.
        :param lose_messages: at the rate ``message_loss``, as in training. ``generator`` draws which.
        :return: ``[envs, joint action]`` with continuous values scaled to [-1, 1], and not clipped; the
            ``[envs, agents]`` extras by name; and the next RNN state.
        """
        request = Request(sample, generator, with_critics, exploration or self.exploration, only, lose_messages)
        for backend in self.backends:
            acted = backend.act(self, observation, rnn_state, request)
            if acted is not None:
                return acted
        raise RuntimeError("No backend has acted. Keep TorchActing as the last of policy.backends.")

    def choose(self, observations: Observations, rnn_state: tuple[th.Tensor, ...], request: Request) -> Choice:
        """``act`` in torch, for raw observations and an RNN state with the batch last."""
        noise = request.generator if request.lose_messages else None
        observations = self.with_lost_messages(self.normalized(observations), noise)
        if rnn_state:
            observations = observations._replace(sequence=RnnSequence(rnn_state[0]))
        actor = self.acting_actor
        encoded = actor.encode(observations)
        outputs = actor(observations, False, encoded)
        head = self.action_head
        actions = []
        for block, output, mask in zip(self.roster.blocks, outputs, observations.masks, strict=True):
            if request.sample:
                actions.append(head.sample(block.action, output, mask, request.generator, request.exploration))
            else:
                actions.append(head.mode(block.action, output, mask))
        next_state = actor.next_state(encoded, observations) if self.rnn_size else None
        if request.with_critics:
            return self.run_critics(ActorPass(observations, encoded, outputs, actions, next_state), rnn_state, request)
        return Choice(actions, {}, () if next_state is None else (next_state,))

    def run_critics(self, actors: ActorPass, rnn_state: tuple[th.Tensor, ...], request: Request) -> Choice:
        """Add to the actors' choice what ``with_critics`` asks for."""
        raise NotImplementedError

    def initial_rnn_state(self, n_envs: int, with_critics: bool = False) -> RnnState:
        """The RNN state at the start of an episode, for ``act`` with the same ``with_critics``."""
        sizes = self.rnn_sizes if with_critics else (self.rnn_size,)
        return tuple(np.zeros((n_envs, len(self.roster), size), np.float32) for size in sizes) if any(sizes) else ()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        inputs = self.read(observation, action_masks)
        if not inputs.agents:
            return {}, state
        if self.rnn_size:
            self.forgotten_state.check(inputs.agents[0], state, episode_start)
            rnn_state = inputs.rnn_state(state, episode_start, (self.rnn_size,))
            actions, _, state = self.act(inputs.observation, rnn_state, sample=not deterministic)
        elif inputs.asks_for_one and self._is_decentralized:
            columns = self.roster.columns_of(inputs.agents[0])
            actions, _, _ = self.act(inputs.observation, (), sample=not deterministic, only=inputs.agents[0])
            return inputs.lone_action(self._scale.to_env_unclipped(actions, columns)), state
        else:
            actions, _, _ = self.act(inputs.observation, (), sample=not deterministic)
        return inputs.actions(self._scale.to_env(actions)), state

    def read(self, observation: Any, action_masks: Any) -> PredictInput:
        """The checked arguments of ``predict``."""
        inputs = PredictInput(self.roster, observation, action_masks, may_wait=self.channel is not None)
        if inputs.agents:
            inputs.require_masks(self.masked_agents)
            if self.channel is not None:
                self.channel.warn_of_unheard(inputs.agents)
        return inputs

    @property
    def acting_actor(self) -> Actors:
        """The actors that ``act`` runs."""
        return self.actor

    @property
    def acting_critics(self) -> Critics | None:
        """The critics whose values are the extra ``"values"`` as they are, so that a backend may run them."""
        return None

    def note_masks(self, observation: JointObservation) -> None:
        """Remember whose actions the env restricts, so that ``predict`` can tell when a mask is forgotten."""
        for block in self.roster.blocks:
            if block.mask_key is None or block.observation.has_mask or self.masked_agents.issuperset(block.agents):
                continue
            masks = observation[block.mask_key]
            if not all_set(masks):
                restricted = (~masks.all(axis=2) & observation[ACTING][:, block.rows]).any(axis=0)
                self.masked_agents.update(block.agents[index] for index in np.flatnonzero(restricted))

    def with_own_masks(self, observation: JointObservation) -> JointObservation:
        """The observation, with the action masks that the policy itself adds to the env's."""
        if not self.reads_entities:
            return observation
        masked = dict(observation)
        masks = self.normalized(self.tensors(observation)).masks
        for block, mask in zip(self.roster.blocks, masks, strict=True):
            if block.mask_key and mask is not None:
                masked[block.mask_key] = mask.permute(2, 0, 1).cpu().numpy()
        return masked

    # Units.

    def tensors(self, observation: JointObservation) -> Observations:
        """The observation as raw tensors, with the state if a critic reads it."""
        return observation_tensors(self.roster, observation, self.device, self.uses_state)

    def normalized(self, observations: Observations) -> Observations:
        """Raw observations as the networks read them."""
        if self.channel is not None:
            observations = self.channel.read(observations)
        normalizer = self.normalizer
        normalized = observations if normalizer is None else normalizer(observations)
        if self.reads_entities:
            return normalized._replace(masks=self._encoder.action_masks(observations))
        if self.blank_hidden is None:
            return normalized
        by_block = zip(self.blank_hidden, normalized.vectors, observations.vectors, strict=True)
        return normalized._replace(vectors=[blank(vectors, raw) for blank, vectors, raw in by_block])

    def with_lost_messages(self, observations: Observations, noise: th.Generator | None = None) -> Observations:
        """:param noise: in training, what draws the ``message_loss``. Otherwise only ``losing_messages`` loses any."""
        return observations if self.channel is None else self.channel.lossy(observations, noise)

    def to_critic_units(self, values: th.Tensor, observations: Observations | None = None) -> th.Tensor:
        """Convert ``[agents, batch]`` rewards or returns from the env's units to the critics'.

        :param observations: those of the same batch, if that may be packed.
        """
        moments = self.value_moments
        if moments is None:
            return values
        shift, scale = moments.units(observations)
        return (values - shift) * scale if moments.centred else values * scale

    def to_reward_units(self, values: th.Tensor, observations: Observations | None = None) -> th.Tensor:
        """The inverse of ``to_critic_units``. While nothing has varied, every value is that constant."""
        if self.value_moments is None:
            return values
        shift, scale = self.value_moments.units(observations)
        return shift + values / scale.masked_fill(scale == 0, math.inf)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Joint actions from [-1, 1] to the env's units. Choices are left alone."""
        return self._scale.to_env(scaled_action)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self._scale.from_env(action)

    # Building and training.

    def make_head(self) -> Head:
        return Head()

    def encoder_factory(self, kind: str, recurrent: bool = True) -> EncoderFactory:
        """How new ``"actor"`` or ``"critic"`` networks get their features.

        :param recurrent: False leaves out a critic's LSTMs.
        """
        return self._encoder.for_actors() if kind == "actor" else self._encoder.for_critics(self.actor, recurrent)

    def make_actors(self) -> Actors:
        """New actors, of the kind that ``self.actor`` is."""
        hidden = self._custom_actor or self._actor_widths
        groups = self.sharing.actors
        factory = self.encoder_factory("actor")
        if self.channel is not None and self.actors_class is not Actors:
            raise ValueError("message_size needs the built-in actors, but this policy has an actors_class of its own.")
        make = self.actors_class if self.channel is None else self.channel.make_actors
        head = self.action_head
        return make(
            self.network_roster, groups, hidden, factory, self._style, self.agent_index, head, self.separate_actors
        )

    def _make_critic(
        self, scopes: Sequence[CriticScope], factory: EncoderFactory, with_actions: bool, late_actions: bool = False
    ) -> Critics:
        roster = self.network_roster
        groups = self.sharing.critics
        if self.pooled_critic:
            return PooledCritics(roster, groups, scopes, self.critic_widths, factory, self._style, with_actions)
        hidden = self._custom_critic or self.critic_widths
        return ConcatCritics(roster, groups, scopes, hidden, factory, self._style, late_actions, with_actions)

    def make_optimizer(self, network: nn.Module) -> th.optim.Optimizer:
        """An optimiser for ``network``. The algorithm sets its learning rate before every update."""
        kwargs: dict[str, Any] = {"lr": 1e-3, **self.optimizer_kwargs}
        if issubclass(self.optimizer_class, th.optim.Adam | th.optim.AdamW):
            kwargs.setdefault("eps", self._adam_eps)
        fusable = self.optimizer_class is th.optim.Adam and not {"foreach", "fused"} & kwargs.keys()
        optimizer_class = FusedAdam if fusable else self.optimizer_class
        return optimizer_class(self._encoder.parameter_groups(network), **kwargs)

    def warn_of_large_critics(self) -> None:
        """Call this before the critics are built, since that may itself take long."""
        if self.n_critics and not (self.pooled_critic or self._custom_critic):
            scopes = [self.sharing.scopes[group[0]] for group in self.sharing.critics]
            first_width = self.critic_widths[0] if self.critic_widths else 1
            notices.warn_of_large_critics(self.roster, scopes, self.actor.feature_widths(), first_width)

    def start_training(self) -> None:
        """The algorithm calls this once it has added its networks."""
        self.can_train = True
        self._encoder.prepare_training(
            {kind: getattr(self, kind) for kind in ("actor", "critic") if hasattr(self, kind)}
        )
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

    @property
    def has_lstms(self) -> bool:
        """Whether any network has an LSTM, or will have once the critics are built."""
        return self.rnn_size > 0 or self._encoder.has_critic_lstm

    def copies_of(self, kind: str) -> list[Any]:
        """The ``"actor"`` or ``"critic"`` networks, and their targets."""
        return [getattr(self, name) for name in (kind, f"{kind}_target") if hasattr(self, name)]

    def why_not_packed(self) -> str | None:
        """Why these networks cannot take packed batches, or None if they can. Ask again once the critics are built."""
        if self.separate_actors:
            return "its actors learn one at a time"
        reason = why_sharing_forbids_packing(self.roster, self.sharing, self.pooled_critic, self.n_critics > 0)
        for name, network in self.named_children():
            reason = reason or why_network_forbids_packing(name, network, self.sharing.actors)
        for name, _ in self.named_parameters(recurse=False):
            reason = reason or f"its parameter {name} may need a row for every agent"
        return reason

    def copy_actors_to_targets(self) -> None:
        for target in self.copies_of("actor")[1:]:
            target.load_state_dict(self.actor.state_dict())

    def cloning_losses(
        self, observations: Observations, actions: list[th.Tensor], encoded: list[Encoded] | None = None
    ) -> th.Tensor:
        """``[agents, batch]``: how far the actors are from choosing these actions.

        :param encoded: from ``actor.encode``, for a caller that needs the next RNN state too.
        """
        return self.cloning_losses_of(self.actor(observations, True, encoded), observations, actions)

    def cloning_losses_of(
        self, outputs: list[th.Tensor], observations: Observations, actions: list[th.Tensor]
    ) -> th.Tensor:
        """The same for the actors' outputs."""
        by_block = zip(self.roster.blocks, outputs, observations.masks, actions, strict=True)
        return join(
            [self.action_head.cloning_losses(block.action, out, mask, wanted) for block, out, mask, wanted in by_block]
        )

    def _check_size(self) -> None:
        """Count the layers of ``net_arch`` in all networks together. Each layer also checks itself when it is built."""
        n_weights = len(self.sharing.actors) * mlp_weights(self._actor_widths)
        # A critic ends in one value.
        n_weights += self.n_critics * len(self.sharing.critics) * mlp_weights([*self.critic_widths, 1])
        fix = "Lower net_arch or n_critics" if self.n_critics > 1 else "Lower net_arch"
        check_weights_fit(n_weights, "The hidden layers", f"{fix}, or share networks with policy_groups.")

    # SB3's interface.

    @property
    def device(self) -> th.device:
        """SB3's version walks the parameters, which would cost a tenth of ``predict``."""
        return self._device_marker.device

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        """SB3's tensor interface, for a batch of ``VecEnv`` observations."""
        arrays = {key: tensor.cpu().numpy() for key, tensor in observation.items()}
        return th.as_tensor(self.predict(arrays, deterministic=deterministic)[0], device=self.device)

    def save(self, path: str) -> NoReturn:
        raise TypeError(
            "SB3's policy files are pickles. Use model.save(path, exclude=['critic']) for the actors alone."
        )

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> NoReturn:
        raise TypeError("SB3's policy files are pickles, which can run code. Use sb3_marl.load(path).policy.")
