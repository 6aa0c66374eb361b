"""Encoders: how a policy normalises its observations, and what makes features of them for the actors and the critics.

A policy's name picks its encoder. An encoder has no weights. It builds those that go into each stack of networks.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_marl.networks.actors import Actors
from sb3_marl.networks.entities.hiding import BlankHidden, visibility_columns
from sb3_marl.networks.entities.nodes import Input, Node
from sb3_marl.networks.entities.spec_network import SpecNetwork
from sb3_marl.networks.extractors import ImageExtractor, RawMoments, extractor_space
from sb3_marl.networks.grids import GridExtractor, GridMoments, find_grids
from sb3_marl.networks.normalizers import Moments, plain_moments
from sb3_marl.networks.stacks import EncoderFactory
from sb3_marl.spaces.groups import Stack
from sb3_marl.spaces.roster import Block, Roster, refuse_sets
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.settings import count, flag, optional, options, setting, settings_table
from sb3_marl.utils.validation import check_subclass

LSTM_HIDDEN_SIZE = setting(
    64, "The width of the LSTM in each actor and each critic, and of `MlpLstmPolicy`'s dense layer before it.", count()
)


def _check_extractor_class(name: str, value: object) -> object:
    check_subclass(name, value, BaseFeaturesExtractor)
    return value


class Encoder:
    """Flattens the observation, or runs a user's features extractor. Its settings are among the ``policy_kwargs``.

    :param policy_options: the values of all ``policy_kwargs``.
    """

    #: What becomes of images: flattened, or run through a CNN where there are any, or required.
    images: ClassVar[Literal["flatten", "cnn", "required"]] = "flatten"
    #: Whether it obeys entities' masks, with weights that also fit other numbers of them.
    reads_entities: ClassVar[bool] = False
    #: Whether the critics will have an LSTM although the actors may have none.
    has_critic_lstm = False

    normalize_observations: bool | None = setting(
        None,
        "Standardises Box observations with running statistics, which are saved with the model. None does so too, "
        "except that a `features_extractor_class` gets them raw, as in SB3.",
        optional(flag),
    )
    blank_hidden_entities: bool = setting(
        True, "A policy that flattens its observations gets zeros for the entities that a `<set>_mask` hides.", flag
    )
    features_extractor_class: type[BaseFeaturesExtractor] | None = setting(
        None,
        "An SB3 features extractor. Each actor and each critic gets one of its own.",
        optional(_check_extractor_class),
    )
    features_extractor_kwargs: dict[str, Any] = setting(
        None, "The features extractor's arguments, such as `cnn_output_dim` for the built-in CNNs.", options
    )

    def __init__(self, roster: Roster, policy_options: Mapping[str, Any]) -> None:
        self.roster = roster
        for name in settings_table(type(self)):
            setattr(self, name, policy_options[name])
        if not self.reads_entities:
            refuse_sets(roster, "this policy", 'Use "EntityPolicy" or "EntityLstmPolicy".')
        has_images = any(block.observation.image_shapes for block in roster.blocks)
        # Beside an image, a grid is flattened: saved weights depend on that.
        self._reads_grids = self.images == "required" and not (self.features_extractor_class or has_images)
        if self._reads_grids and not any(find_grids(block.observation) for block in roster.blocks):
            name = "CnnLstmPolicy" if "lstm_hidden_size" in policy_options else "CnnPolicy"
            raise ValueError(
                f"{name} needs images or grids (a Box with two or three axes), but agent "
                f"{roster.agents[0]!r} observes {roster.blocks[0].observation.frame.space}. Use MlpPolicy or "
                "MlpLstmPolicy, or pass a features_extractor_class."
            )

    def make_moments(self, group_of_agent: Sequence[int], block: Block) -> Moments:
        """The running statistics of one block's observations."""
        if self.features_extractor_class and self.normalize_observations is None:
            return RawMoments(group_of_agent, block.observation)
        if self._reads_grids and find_grids(block.observation):
            return GridMoments(group_of_agent, block.observation, self.features_extractor_kwargs.get("channels_first"))
        return plain_moments(group_of_agent, block)

    def make_blanks(self) -> nn.ModuleList | None:
        """For each block, what blanks its hidden entities. None if there are none, or the networks read the masks."""
        if not self.blank_hidden_entities or self.reads_entities or self.features_extractor_class:
            return None
        if not any((visibility_columns(block.observation) >= 0).any() for block in self.roster.blocks):
            return None
        return nn.ModuleList(BlankHidden(block.observation) for block in self.roster.blocks)

    def for_actors(self) -> EncoderFactory:
        return EncoderFactory(self._make_extractor)

    def for_critics(self, actors: Actors, recurrent: bool = True) -> EncoderFactory:
        """:param recurrent: False leaves out any LSTM, for a network that judges single steps."""
        return self.for_actors() if recurrent else EncoderFactory(self._make_extractor)

    def action_masks(self, observations: Observations) -> list[th.Tensor | None]:
        """The action masks of raw observations, with any limits that the encoder adds."""
        return observations.masks

    def prepare_training(self, networks: Mapping[str, nn.Module]) -> None:
        """Called once the ``"actor"`` and any ``"critic"`` networks are built."""

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """What an optimiser of ``network`` gets."""
        return [{"params": list(network.parameters())}]

    def _make_extractor(self, block: Block) -> nn.Module | None:
        if self._reads_grids and find_grids(block.observation):
            return GridExtractor(block.observation, **self.features_extractor_kwargs)
        if self.features_extractor_class is None and (self.images == "flatten" or not block.observation.image_shapes):
            return None
        extractor_class = self.features_extractor_class or ImageExtractor
        return extractor_class(extractor_space(block.observation), **self.features_extractor_kwargs)


class MultiInputEncoder(Encoder):
    """A CNN for each image, if there are any."""

    images = "cnn"


class CnnEncoder(Encoder):
    """A CNN for each image or grid, of which there must be one."""

    images = "required"


class LstmEncoder(Encoder):
    """A dense layer and an LSTM in each actor and each critic, after any CNNs and before the layers of ``net_arch``."""

    images: ClassVar[Literal["flatten", "cnn", "required"]] = "cnn"

    lstm_hidden_size: int = LSTM_HIDDEN_SIZE

    def for_actors(self) -> EncoderFactory:
        return EncoderFactory(self._make_extractor, self._make_lstm)

    def _make_lstm(self, stack: Stack, width: int) -> SpecNetwork:
        spec = [{"type": "dense", "units": self.lstm_hidden_size}, {"type": "lstm", "units": self.lstm_hidden_size}]
        inputs = {"main": Input(Node(width), columns=slice(None), padding=np.zeros(0))}
        return SpecNetwork(spec, stack.n_slots, inputs, action=None, argument="the LSTM")


class CnnLstmEncoder(LstmEncoder):
    """As ``LstmEncoder``, with an image or a grid required."""

    images = "required"
