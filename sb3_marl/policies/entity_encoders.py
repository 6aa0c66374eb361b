"""The encoders of observations that hold sets of entities, whatever their order and number."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.actors import Actors
from sb3_marl.networks.entities.layers import without_hidden
from sb3_marl.networks.entities.moments import EntityMoments
from sb3_marl.networks.entities.nodes import input_nodes
from sb3_marl.networks.entities.spec_network import SpecNetwork
from sb3_marl.networks.entities.specs import default_spec
from sb3_marl.networks.layers import StackedBatchNorm, StackedLayerNorm
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import EncoderFactory, StackNetwork
from sb3_marl.policies.encoders import LSTM_HIDDEN_SIZE, Encoder
from sb3_marl.spaces.groups import Stack, select
from sb3_marl.spaces.roster import Block, Roster, agent_context
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.settings import count, flag, number, setting

_Spec = Sequence[Mapping[str, Any]]


class EntityEncoder(Encoder):
    """Entity layers, from a spec or from the spaces."""

    reads_entities = True
    lstm_hidden_size: int | None = None

    net_arch: object = setting(
        {"pi": (), "qf": (64,)},
        'The widths of the hidden layers that follow the entity layers: a list, or `{"pi": [...], "qf": [...]}` for '
        "actors and critics apart.",
    )
    embedding_size: int = setting(32, "The width of an entity's embedding in the default entity layers.", count())
    graph_layers: int = setting(
        3,
        "The `message_passing` layers for a Graph in the default entity layers: how many edges far a node sees.",
        count(0),
    )
    pick_by_longest_name: bool = setting(
        True, "With the sets `boxes` and `big_boxes`, the action `grab_big_boxes` picks from the second only.", flag
    )
    network_spec: _Spec | None = setting(
        None, "The actors' entity layers, as a list of dicts. None builds them from the spaces."
    )
    v_network_spec: _Spec | None = setting(
        None, "The critics' entity layers, as a list of dicts. None builds them from the spaces."
    )
    omniscient_critic: bool = setting(
        True, "Critics also see the entities that a mask hides from the actors, though never padding.", flag
    )
    variance_floor: float = setting(
        0.0, "The least variance that normalisation takes an input to have, in the env's units.", number()
    )
    weight_decay: float = setting(0.0, "An L2 penalty on the layers' kernels, and not on biases or norms.", number())
    freeze: Sequence[str] | str | None = setting(
        None, 'Names or patterns of the layers that do not learn, such as `"actor/embed_*"`.'
    )
    train_only: Sequence[str] | str | None = setting(
        None, 'Names or patterns of the only layers that learn, such as `"*/head"`.'
    )

    def __init__(self, roster: Roster, policy_options: Mapping[str, Any]) -> None:
        super().__init__(roster, policy_options)
        if self.features_extractor_class is not None:
            raise ValueError("An entity policy takes no features_extractor_class. Describe it in network_spec.")
        if policy_options.get("share_features_extractor") and self.v_network_spec is not None:
            raise ValueError(
                "With share_features_extractor, critics read the output of network_spec, and v_network_spec would go "
                "unused. Set one of the two to its default."
            )
        if roster.n_frames > 1:
            raise ValueError("VecFrameStack flattens the entities. Remove it; EntityLstmPolicy has an LSTM.")
        for block in roster.blocks:
            with agent_context("observation space", block.agents[0]):
                input_nodes(block.observation)
        layers = self.v_network_spec if isinstance(self.v_network_spec, list | tuple) else ()
        self.has_critic_lstm = any(isinstance(layer, Mapping) and layer.get("type") == "lstm" for layer in layers)
        #: By block, the ``choice_flags`` of its actors' encoders.
        self._choice_flags: dict[int, np.ndarray | None] = {}

    def make_moments(self, group_of_agent: Sequence[int], block: Block) -> Moments:
        return EntityMoments(group_of_agent, block.observation, self.variance_floor)

    def for_actors(self) -> EncoderFactory:
        return EncoderFactory(make_encoder=partial(self._make_network, is_actor=True))

    def for_critics(self, actors: Actors, recurrent: bool = True) -> EncoderFactory:
        encoders = {network.block.index: network.encoder for network in actors.networks}
        picks = {block: encoder.picks for block, encoder in encoders.items() if encoder is not None and encoder.picks}
        return EncoderFactory(
            make_encoder=partial(self._make_network, is_actor=False, recurrent=recurrent), picks=picks
        )

    def action_masks(self, observations: Observations) -> list[th.Tensor | None]:
        """The masks also forbid picking a hidden entity."""
        masks = []
        for block, vectors, mask in zip(self.roster.blocks, observations.vectors, observations.masks, strict=True):
            flags = self._choice_flags[block.index]
            masks.append(mask if flags is None else without_hidden(vectors, flags, block.action.categories, mask))
        return masks

    def prepare_training(self, networks: Mapping[str, nn.Module]) -> None:
        layers = list(_named_layers(networks))
        names = list(dict.fromkeys(name for name, _ in layers))
        frozen = set(select(names, self.freeze, "freeze", "layer") if self.freeze else ())
        if self.train_only is not None:
            frozen |= set(names) - set(select(names, self.train_only, "train_only", "layer"))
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
        if not self.weight_decay:
            return [{"params": kernels + rest}]
        return [{"params": kernels, "weight_decay": self.weight_decay}, {"params": rest}]

    def _make_network(self, stack: Stack, width: int, is_actor: bool, recurrent: bool = True) -> SpecNetwork:
        block = stack.block
        action = block.action if is_actor else None
        inputs = input_nodes(block.observation, omniscient=self.omniscient_critic and not is_actor)
        argument = "network_spec" if is_actor else "v_network_spec"
        spec = getattr(self, argument)
        if spec is None:
            spec = default_spec(
                inputs, action, self.embedding_size, self.lstm_hidden_size, self.graph_layers, self.pick_by_longest_name
            )
        if not recurrent:
            # A dense layer of the same width takes the place of each LSTM.
            spec = [{**layer, "type": "dense"} if layer.get("type") == "lstm" else layer for layer in spec]
        encoder = SpecNetwork(spec, stack.n_slots, inputs, action, f"{argument} for agent {block.agents[0]!r}")
        if is_actor and self.lstm_hidden_size and not encoder.rnn_size:
            raise ValueError("EntityLstmPolicy's network_spec has no lstm layer. Add one, or use EntityPolicy.")
        if is_actor:
            self._choice_flags[block.index] = encoder.choice_flags()
        return encoder


class EntityLstmEncoder(EntityEncoder):
    """Entity layers that end in an LSTM."""

    lstm_hidden_size: int = LSTM_HIDDEN_SIZE


def _named_layers(networks: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter, as ``actor/<layer>`` or ``critic/<layer>``. What follows the spec is the layer ``head``."""
    for kind, module in networks.items():
        for network in module.modules():
            if not isinstance(network, StackNetwork):
                continue
            names = [wiring.name for wiring in network.encoder.wiring] if network.encoder else []
            for path, parameter in network.named_parameters():
                # An encoder's parameter has the path encoder.layers.<number>.<name>.
                layer = names[int(path.split(".")[2])] if path.startswith("encoder.") else "head"
                yield f"{kind}/{layer}", parameter
