"""What the entity and LSTM policies put before an algorithm's own networks. Each is mixed into a family's policy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.actors import Head
from sb3_marl.networks.entities.graph import Graph
from sb3_marl.networks.entities.layers import flags_set
from sb3_marl.networks.entities.moments import EntityMoments
from sb3_marl.networks.entities.nodes import Input, Node, input_nodes
from sb3_marl.networks.entities.specs import default_spec
from sb3_marl.networks.layers import StackedBatchNorm, StackedLayerNorm
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks, EncoderFactory
from sb3_marl.policies.base import MultiAgentPolicy, Sharing
from sb3_marl.spaces.groups import Stack, select
from sb3_marl.spaces.roster import Block, JointObservation, Roster, agent_context
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.validation import check_count, check_flag, check_number


class WithLstm(MultiAgentPolicy):
    """Gives each actor and each critic a memory: a dense layer and an LSTM, before the layers of ``net_arch``.

    :param lstm_hidden_size: The width of the LSTM in each actor and each critic, and of the dense layer before it.
    """

    images = "cnn"

    def __init__(self, roster: Roster, sharing: Sharing, *, lstm_hidden_size: int = 64, **kwargs: Any) -> None:
        self._lstm_size = check_count("lstm_hidden_size", lstm_hidden_size)
        super().__init__(roster, sharing, **kwargs)

    def encoder_factory(self, kind: str) -> EncoderFactory:
        def make(stack: Stack, width: int) -> Graph:
            spec = [{"type": "dense", "units": self._lstm_size}, {"type": "lstm", "units": self._lstm_size}]
            return Graph(spec, stack.n_slots, {"main": Input(Node(width), slice(None), np.zeros(0))}, None, "the LSTM")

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
    #: Whether the algorithm trains on sequences, as an LSTM needs.
    takes_lstms: ClassVar[bool] = False
    _lstm_size: int | None = None

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        net_arch: Any = {"pi": (), "qf": (64,)},  # noqa: B006 (never changed; checkpoints record the default)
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
        self._embedding_size, self._omniscient = check_count("embedding_size", embedding_size), omniscient_critic
        self._variance_floor = check_number("variance_floor", variance_floor)
        self._specs = {"network_spec": network_spec, "v_network_spec": v_network_spec}
        self._weight_decay, self._freeze, self._train_only = (
            check_number("weight_decay", weight_decay),
            freeze,
            train_only,
        )
        super().__init__(roster, sharing, net_arch=net_arch, **kwargs)
        self._choice_flags = {network.block.index: network.encoder.choice_flags() for network in self.actor.networks}

    def encoder_factory(self, kind: str) -> EncoderFactory:
        def make(stack: Stack, width: int) -> Graph:
            is_actor = kind == "actor"
            argument, action = ("network_spec", stack.block.action) if is_actor else ("v_network_spec", None)
            inputs = input_nodes(stack.block.observation, omniscient=self._omniscient and not is_actor)
            if (spec := self._specs[argument]) is None:
                spec = default_spec(inputs, action, self._embedding_size, self._lstm_size)
            graph = Graph(spec, stack.n_slots, inputs, action, f"{argument} for agent {stack.block.agents[0]!r}")
            if graph.memory_size and not self.takes_lstms:
                raise ValueError(f"{argument} has an lstm layer, which only MAPPO, IPPO and HAPPO train. Remove it.")
            if is_actor and self._lstm_size and not graph.memory_size:
                raise ValueError("EntityLstmPolicy's network_spec has no lstm layer. Add one, or use EntityPolicy.")
            return graph

        actors = () if kind == "actor" else self.actor.networks
        return EncoderFactory(
            make_encoder=make, picks={n.block.index: n.encoder.picks for n in actors if n.encoder.picks}
        )

    def head(self) -> Head:
        return replace(super().head(), small=True)

    def make_moments(self, group_of_agent: Sequence[int], block: Block) -> Moments:
        return EntityMoments(group_of_agent, block.observation, self._variance_floor)

    def normalized(self, observations: Observations) -> Observations:
        """Also forbids the choice of a hidden entity."""
        masks = [self._mask(block, observations) for block in self.roster.blocks]
        return super().normalized(observations)._replace(masks=masks)

    def with_own_masks(self, observation: JointObservation) -> JointObservation:
        masks = zip(self.roster.blocks, self.normalized(self.tensors(observation)).masks, strict=True)
        return observation | {
            b.mask_key: m.permute(2, 0, 1).cpu().numpy() for b, m in masks if b.mask_key and m is not None
        }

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
        kernels, rest = list[nn.Parameter](), list[nn.Parameter]()
        for module in network.modules():
            for name, parameter in module.named_parameters(recurse=False):
                is_kernel = name.endswith("weight") and not isinstance(module, StackedLayerNorm | StackedBatchNorm)
                (kernels if is_kernel else rest).append(parameter)
        if not self._weight_decay:
            return [{"params": kernels + rest}]
        return [{"params": kernels, "weight_decay": self._weight_decay}, {"params": rest}]

    def _named_layers(self) -> Iterator[tuple[str, nn.Parameter]]:
        """``actor/<layer>`` and ``critic/<layer>``. What follows the spec is the layer ``head``."""
        for kind in ("actor", "critic"):
            for networks_of_agents in getattr(self, kind, nn.Module()).modules():
                for network in networks_of_agents.networks if isinstance(networks_of_agents, AgentNetworks) else ():
                    names = [name for name, _, _ in network.encoder.wiring] if network.encoder else []
                    for path, parameter in network.named_parameters():
                        layer = names[int(path.split(".")[2])] if path.startswith("encoder.") else "head"
                        yield f"{kind}/{layer}", parameter

    def _mask(self, block: Block, observations: Observations) -> th.Tensor | None:
        given = observations.masks[block.index]
        if (flags := self._choice_flags[block.index]) is None:
            return given
        visible = flags_set(observations.vectors[block.index], flags)
        given = th.ones_like(visible) if given is None else given
        parts = zip(
            (visible & given).split(block.action.categories, 1), given.split(block.action.categories, 1), strict=True
        )
        # An agent must choose something. Hidden entities' logits are all 0, so the choice then tells nothing of them.
        return th.cat([th.where(both.any(1, keepdim=True), both, allowed) for both, allowed in parts], dim=1)


class WithEntitiesAndLstm(WithEntities):
    """An entity policy with a memory.

    :param lstm_hidden_size: The width of the LSTM that ends the default entity layers.
    """

    takes_lstms = True

    def __init__(self, roster: Roster, sharing: Sharing, *, lstm_hidden_size: int = 64, **kwargs: Any) -> None:
        self._lstm_size = check_count("lstm_hidden_size", lstm_hidden_size)
        super().__init__(roster, sharing, **kwargs)
