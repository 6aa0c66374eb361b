"""The base policy: observations in, env-ready actions out, for one agent or a whole ``VecEnv``."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from sb3_marl.action_scale import ActionScale
from sb3_marl.agents import PRESENT, SOLO_AGENT, Block, Team, TeamObservation, blame
from sb3_marl.batches import Observations, observation_tensors
from sb3_marl.checks import check_flag, check_keys, keyword_defaults, listing, without_sb3_defaults
from sb3_marl.groups import Group, View
from sb3_marl.networks.extractors import ImageExtractor, extractor_space
from sb3_marl.networks.normalizers import ObservationNormalizer
from sb3_marl.networks.optimizers import FusedAdam


@dataclass(frozen=True)
class Sharing:
    """``policy_groups``, ``critic_groups`` and ``critic_scope``, resolved for a team."""

    actors: list[Group]
    critics: list[Group]
    views: list[View]

    @property
    def uses_state(self) -> bool:
        return any(view.uses_state for view in self.views)


class TeamPolicy(BasePolicy):
    """All of a team's networks.

    :param normalize_observations: standardise Box observations with running statistics.
    :param features_extractor_class: an SB3 features extractor; each actor and each critic gets its own.
    :param features_extractor_kwargs: its arguments.
    :param optimizer_class: the optimiser. It must treat every weight on its own, as Adam and SGD do.
    :param optimizer_kwargs: its arguments, such as ``weight_decay`` for an L2 penalty.
    """

    #: The networks that choose the actions.
    actor: Any
    #: What becomes of images: flattened, or run through a CNN where there are any, or required.
    images: ClassVar[Literal["flatten", "cnn", "required"]] = "flatten"

    def __init__(
        self,
        team: Team,
        sharing: Sharing,
        *,
        normalize_observations: bool = True,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        unknown = without_sb3_defaults(unknown, share_features_extractor=False, normalize_images=True)
        check_keys("policy_kwargs", unknown, keyword_defaults(type(self)))
        check_flag("normalize_observations", normalize_observations)
        check_subclass("features_extractor_class", features_extractor_class or FlattenExtractor, BaseFeaturesExtractor)
        check_subclass("optimizer_class", optimizer_class, th.optim.Optimizer)
        super().__init__(
            team.observation_space,
            team.action_space,
            features_extractor_class or ImageExtractor,
            features_extractor_kwargs,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        self.team, self.sharing = team, sharing
        self._custom_extractor = features_extractor_class is not None
        if self.images == "required" and not (self._custom_extractor or any(map(_has_images, team.blocks))):
            raise ValueError(
                f"CnnPolicy needs images (a uint8 Box from 0 to 255), but agent {team.agents[0]!r} observes "
                f"{team.blocks[0].observation.space}. Use MlpPolicy, or pass a features_extractor_class."
            )
        self._uses_state = sharing.uses_state
        self.normalizer = (
            ObservationNormalizer(team, sharing.actors, self._uses_state) if normalize_observations else None
        )
        self._scale = ActionScale(team)
        self._device = th.device("cpu")

    @abstractmethod
    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        """Per block, ``[agents, action size, batch]`` with continuous values in [-1, 1], from normalised inputs."""

    @abstractmethod
    def cloning_losses(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """``[agents, batch]``: how far the actors are from choosing these actions."""

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        team = self.team
        if isinstance(observation, Mapping) and PRESENT in observation and observation.keys() - team.index.keys():
            actions = self.joint_actions(self._from_vec_env(observation, action_masks), deterministic)
            return team.cast_actions(actions), state

        by_agent, masks = self.by_agent(observation, "observation"), self.by_agent(action_masks, "action_masks")
        if not by_agent:
            return {}, state
        packed, batch = team.pack(by_agent, masks)
        team.check_values(packed)
        joint = self.joint_actions(packed, deterministic)
        by_index = team.split_actions(joint if batch else joint[0])
        result = {agent: by_index[team.index[agent]] for agent in by_agent}
        if team.solo and by_agent is not observation:
            action = result[SOLO_AGENT]
            return np.asarray(action) if isinstance(action, int) else action, state
        return result, state

    def by_agent(self, value: Any, name: str) -> Mapping[Any, Any]:
        """``{agent: value}``, also when a Gymnasium env's user passes the bare value."""
        if self.team.solo and value is not None:
            if not (isinstance(value, Mapping) and list(value) == [SOLO_AGENT]):
                return {SOLO_AGENT: value}
        elif not isinstance(value, Mapping) and (value is not None or name == "observation"):
            hint = " reset() returns (observations, infos): pass the first." if isinstance(value, tuple) else ""
            raise ValueError(
                f"{name} must be a dict with an entry for some of {listing(self.team.agents)}, "
                f"not a {type(value).__name__}.{hint}"
            )
        return value or {}

    def joint_actions(self, observation: TeamObservation, deterministic: bool) -> np.ndarray:
        """``[batch, joint action]`` in the env's units."""
        observations = observation_tensors(self.team, observation, self._device)
        return self.unscale_action(self.scaled_actions(observations, sample=not deterministic))

    def scaled_actions(
        self, observations: Observations, sample: bool, generator: th.Generator | None = None
    ) -> np.ndarray:
        """``[batch, joint action]`` with continuous values in [-1, 1], from raw tensors."""
        with th.inference_mode():
            actions = self.act(self.normalized(observations), sample, generator)
        return np.concatenate([part.cpu().numpy().reshape(-1, part.shape[2]).T for part in actions], axis=1)

    def tensors(self, observation: TeamObservation) -> Observations:
        """Raw tensors, with the state if a critic reads it."""
        return observation_tensors(self.team, observation, self._device, self._uses_state)

    def normalized(self, observations: Observations) -> Observations:
        normalizer = self.normalizer
        return observations if normalizer is None else normalizer.forward(observations)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Joint actions from [-1, 1] to the env's units. Choices are left alone."""
        return self._scale.to_env(scaled_action)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self._scale.from_env(action)

    def make_extractor(self, block: Block) -> nn.Module | None:
        if not (self._custom_extractor or (self.images != "flatten" and _has_images(block))):
            return None
        return self.features_extractor_class(extractor_space(block.observation), **self.features_extractor_kwargs)

    def make_optimizer(self, network: nn.Module) -> th.optim.Optimizer:
        """The algorithm sets the learning rate before every update."""
        kwargs: dict[str, Any] = {"lr": 1e-3, **self.optimizer_kwargs}
        fusable = self.optimizer_class is th.optim.Adam and not {"foreach", "fused"} & kwargs.keys()
        return (FusedAdam if fusable else self.optimizer_class)(network.parameters(), **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Remember the device whenever the module moves; looking it up would cost a tenth of ``predict``."""
        super()._apply(*args, **kwargs)
        self._device = self.device
        return self

    def _from_vec_env(self, observation: Mapping[str, Any], action_masks: Any) -> TeamObservation:
        team = self.team
        packed = team.latest({key: np.asarray(observation[key]) for key in team.fields if key in observation})
        keys = [PRESENT, *(key for block in team.blocks for key in (*block.keys.values(), block.mask_key) if key)]
        for key in keys:
            if key not in packed or packed[key].shape[1:] != team.fields[key][0]:
                raise ValueError(
                    "This VecEnv's agents or spaces are not those that the model was trained on "
                    f"({listing(team.agents)}). Build it with the same env_kwargs and wrappers."
                )
        for agent, mask in self.by_agent(action_masks, "action_masks").items():
            block, seat = team.seat(agent)
            if block.mask_key:
                packed[block.mask_key] = packed[block.mask_key].copy()
                with blame("action mask", agent):
                    packed[block.mask_key][:, seat] &= block.action.pack_mask(mask, packed[PRESENT].shape[:1])
        team.check_values(packed)
        return packed

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        """SB3's tensor interface, for a batch of ``VecEnv`` observations."""
        arrays = {key: tensor.cpu().numpy() for key, tensor in observation.items()}
        return th.as_tensor(self.joint_actions(self._from_vec_env(arrays, None), deterministic), device=self._device)

    def save(self, path: str) -> NoReturn:
        raise TypeError(
            "SB3's policy files are pickles. Use model.save(path, exclude=['critic']) for the actors alone."
        )

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> NoReturn:
        raise TypeError("SB3's policy files are pickles, which can run code. Use sb3_marl.load(path).policy.")


def check_subclass(name: str, value: Any, base: type) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise ValueError(f"{name} must be a subclass of {base.__module__}.{base.__name__}, not {value!r}.")


def _has_images(block: Block) -> bool:
    return bool(block.observation.image_shapes)
