"""What the entity and LSTM policies put before an algorithm's own networks. Each is mixed into a family's policy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.entities.graph import Graph
from sb3_marl.networks.entities.layers import without_hidden
from sb3_marl.networks.entities.moments import EntityMoments
from sb3_marl.networks.entities.nodes import Input, Node, input_nodes
from sb3_marl.networks.entities.specs import default_spec
from sb3_marl.networks.heads import Head
from sb3_marl.networks.layers import StackedBatchNorm, StackedLayerNorm
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import EncoderFactory, StackNetwork
from sb3_marl.policies.base import MultiAgentPolicy, NetArch, Sharing
from sb3_marl.spaces.groups import Stack, select
from sb3_marl.spaces.roster import Block, JointObservation, Roster, agent_context
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.validation import check_count, check_flag, check_number


class WithLstm(MultiAgentPolicy):
    """Gives each actor and each critic a memory: a dense layer and an LSTM, before the layers of ``net_arch``.

    :param lstm_hidden_size: The width of the LSTM in each actor and each critic, and of the dense layer before it.
    """

    images: ClassVar[Literal["flatten", "cnn", "required"]] = "cnn"

    def __init__(self, roster: Roster, sharing: Sharing, *, lstm_hidden_size: int = 64, **kwargs: Any) -> None:
        self._lstm_size = check_count("lstm_hidden_size", lstm_hidden_size)
        super().__init__(roster, sharing, **kwargs)

    def encoder_factory(self, kind: str) -> EncoderFactory:
        def make(stack: Stack, width: int) -> Graph:
            spec = [{"type": "dense", "units": self._lstm_size}, {"type": "lstm", "units": self._lstm_size}]
            inputs = {"main": Input(Node(width), columns=slice(None), padding=np.zeros(0))}
            return Graph(spec, stack.n_slots, inputs, action=None, argument="the LSTM")

        return EncoderFactory(self.make_extractor, make)


class WithEntities(MultiAgentPolicy):
    """Reads observations that hold sets of entities, whatever their order and number.

    :param net_arch: The widths of the hidden layers that follow the entity layers: a list, or
        ``{"pi": [...], "qf": [...]}`` for actors and critics apart.
    :param embedding_size: The width of an entity's embedding in the default entity layers.
    :param network_spec: The actors' entity layers, as a list of dicts. None builds them from the spaces.
    :param v_network_spec: The critics' entity layers, as a list of dicts. None builds them from the spaces.
    :param omniscient_critic: Critics also see the entities that a mask hides from the actors, though never padding.
    :param variance_floor: The least variance that normalisation takes an input to have, in the env's units.
    :param weight_decay: An L2 penalty on the layers' kernels, and not on biases or norms.
    :param freeze: Names or patterns of the layers that do not learn, such as ``"actor/embed_*"``.
    :param train_only: Names or patterns of the only layers that learn, such as ``"*/head"``.
    """

    reads_entities = True
    _lstm_size: int | None = None

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        net_arch: NetArch | None = {"pi": (), "qf": (64,)},  # noqa: B006 (never changed; checkpoints record the default)
        embedding_size: int = 32,
        network_spec: Sequence[Mapping[str, Any]] | None = None,
        v_network_spec: Sequence[Mapping[str, Any]] | None = None,
        omniscient_critic: bool = True,
        variance_floor: float = 0.0,
        weight_decay: float = 0.0,
        freeze: Sequence[str] | str | None = None,
        train_only: Sequence[str] | str | None = None,
        **kwargs: Any,
    ) -> None:
        check_flag("omniscient_critic", omniscient_critic)
        if kwargs.get("features_extractor_class") is not None:
            raise ValueError("An entity policy takes no features_extractor_class. Describe it in network_spec.")
        if kwargs.get("share_features_extractor") and v_network_spec is not None:
            raise ValueError(
                "With share_features_extractor, critics read the output of network_spec, and v_network_spec would go "
                "unused. Set one of the two to its default."
            )
        if roster.n_frames > 1:
            raise ValueError("VecFrameStack flattens the entities. Remove it; EntityLstmPolicy has a memory.")
        for block in roster.blocks:
            with agent_context("observation space", block.agents[0]):
                input_nodes(block.observation)
        self._embedding_size = check_count("embedding_size", embedding_size)
        self._omniscient = omniscient_critic
        self._variance_floor = check_number("variance_floor", variance_floor)
        self._specs = {"network_spec": network_spec, "v_network_spec": v_network_spec}
        self._weight_decay = check_number("weight_decay", weight_decay)
        self._freeze = freeze
        self._train_only = train_only
        super().__init__(roster, sharing, net_arch=net_arch, **kwargs)
        self._choice_flags = {block: graph.choice_flags() for block, graph in self._actor_graphs().items()}

    def encoder_factory(self, kind: str) -> EncoderFactory:
        def make(stack: Stack, width: int) -> Graph:
            is_actor = kind == "actor"
            argument = "network_spec" if is_actor else "v_network_spec"
            action = stack.block.action if is_actor else None
            inputs = input_nodes(stack.block.observation, omniscient=self._omniscient and not is_actor)
            spec = self._specs[argument]
            if spec is None:
                spec = default_spec(inputs, action, self._embedding_size, self._lstm_size)
            graph = Graph(spec, stack.n_slots, inputs, action, f"{argument} for agent {stack.block.agents[0]!r}")
            if is_actor and self._lstm_size and not graph.rnn_size:
                raise ValueError("EntityLstmPolicy's network_spec has no lstm layer. Add one, or use EntityPolicy.")
            return graph

        if kind == "actor":
            return EncoderFactory(make_encoder=make)
        picks = {block: graph.picks for block, graph in self._actor_graphs().items() if graph.picks}
        return EncoderFactory(make_encoder=make, picks=picks)

    @property
    def has_lstms(self) -> bool:
        spec = self._specs["v_network_spec"]
        layers = spec if isinstance(spec, list | tuple) else ()
        return super().has_lstms or any(isinstance(layer, Mapping) and layer.get("type") == "lstm" for layer in layers)

    def head(self) -> Head:
        return replace(super().head(), small=True)

    def make_moments(self, group_of_agent: Sequence[int], block: Block) -> Moments:
        return EntityMoments(group_of_agent, block.observation, self._variance_floor)

    def normalized(self, observations: Observations) -> Observations:
        """The normalised observations, whose masks also forbid picking a hidden entity."""
        masks = [self._mask(block, observations) for block in self.roster.blocks]
        return super().normalized(observations)._replace(masks=masks)

    def with_own_masks(self, observation: JointObservation) -> JointObservation:
        masked = dict(observation)
        masks = self.normalized(self.tensors(observation)).masks
        for block, mask in zip(self.roster.blocks, masks, strict=True):
            if block.mask_key and mask is not None:
                masked[block.mask_key] = mask.permute(2, 0, 1).cpu().numpy()
        return masked

    def start_training(self) -> None:
        super().start_training()
        layers = list(self._named_layers())
        names = list(dict.fromkeys(name for name, _ in layers))
        frozen = set(select(names, self._freeze, "freeze", "layer") if self._freeze else ())
        if self._train_only is not None:
            frozen |= set(names) - set(select(names, self._train_only, "train_only", "layer"))
        for name, parameter in layers:
            parameter.requires_grad_(name not in frozen)

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        kernels = []
        rest = []
        for module in network.modules():
            for name, parameter in module.named_parameters(recurse=False):
                # The weights of torch's own norms, in a user's module, have one axis.
                is_norm = isinstance(module, StackedLayerNorm | StackedBatchNorm) or parameter.dim() == 1
                if name.endswith("weight") and not is_norm:
                    kernels.append(parameter)
                else:
                    rest.append(parameter)
        if not self._weight_decay:
            return [{"params": kernels + rest}]
        return [{"params": kernels, "weight_decay": self._weight_decay}, {"params": rest}]

    def _actor_graphs(self) -> dict[int, Graph]:
        """An actor's encoder for each block, by the block's index. Within a block they differ in weights only."""
        return {network.block.index: network.encoder for network in self.actor.networks if network.encoder}

    def _named_layers(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Each parameter, as ``actor/<layer>`` or ``critic/<layer>``. What follows the spec is the layer ``head``."""
        for kind in ("actor", "critic"):
            for network in getattr(self, kind, nn.Module()).modules():
                if not isinstance(network, StackNetwork):
                    continue
                names = [wiring.name for wiring in network.encoder.wiring] if network.encoder else []
                for path, parameter in network.named_parameters():
                    # An encoder's parameter has the path encoder.layers.<number>.<name>.
                    layer = names[int(path.split(".")[2])] if path.startswith("encoder.") else "head"
                    yield f"{kind}/{layer}", parameter

    def _mask(self, block: Block, observations: Observations) -> th.Tensor | None:
        mask = observations.masks[block.index]
        flags = self._choice_flags[block.index]
        if flags is None:
            return mask
        return without_hidden(observations.vectors[block.index], flags, block.action.categories, mask)


class WithEntitiesAndLstm(WithEntities):
    """An entity policy with a memory.

    :param lstm_hidden_size: The width of the LSTM that ends the default entity layers.
    """

    def __init__(self, roster: Roster, sharing: Sharing, *, lstm_hidden_size: int = 64, **kwargs: Any) -> None:
        self._lstm_size = check_count("lstm_hidden_size", lstm_hidden_size)
        super().__init__(roster, sharing, **kwargs)
