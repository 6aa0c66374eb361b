"""The settings that every algorithm has, and how a model takes and checks all of its own."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device

from sb3_marl.diagnostics.limits import CostLimits, check_cost_limits
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.groups import Groups, Scope
from sb3_marl.storage.values import Encoder
from sb3_marl.training.trainable import Trainable
from sb3_marl.utils.schedules import as_sb3_schedule, storable_schedule
from sb3_marl.utils.settings import Setting, count, flag, number, optional, options, setting
from sb3_marl.utils.validation import check_choice


class ModelSettings(Trainable):
    """Each ``setting`` in the body of a subclass becomes an argument and an attribute, and is saved."""

    learning_rate: float | Schedule = setting(
        1e-3, "A constant, or a function of the remaining progress (from 1 to 0).", storable_schedule
    )
    batch_size: int = setting(256, "Joint steps per update. All agents learn from the same ones.", count())
    gamma: float = setting(0.95, "The discount factor. Try 0.99 for delayed rewards.", number(high=1.0))
    max_grad_norm: float | None = setting(
        None, "Clips each network's gradient to this norm, on its own.", optional(number(above=True))
    )
    policy_groups: Groups = setting(
        "independent",
        'Who shares an actor: `"independent"`, `"shared"`, `"by_role"`, or a dict such as '
        '`{"hunters": ["adversary_*"]}`, whose unlisted agents are independent.',
        fixed_by="networks",
    )
    critic_groups: Groups | None = setting(
        None, "Who shares a critic. None follows `policy_groups`.", fixed_by="networks"
    )
    critic_scope: Scope | None = setting(
        None,
        'Whom a critic sees: `"all"`, `"role"`, `"self"`, `"state"`, or a dict of those by agent. None is `"all"`, '
        'or `"self"` in the independent algorithms.',
        fixed_by="networks",
    )
    cost_limits: CostLimits = setting(
        None,
        'Bounds on costs in the agents\' infos, as `{"cost": 25}` or `{"cost": {"truck_*": 25}}`: on an agent\'s sum '
        "over an episode, averaged over agents and episodes, with deterministic actions.",
        check_cost_limits,
    )
    policy_kwargs: dict[str, Any] = setting(
        None, "The networks' options, such as `net_arch`.", options, fixed_by="networks"
    )
    stats_window_size: int = setting(100, "Episodes that logged returns average over.", count())
    tensorboard_log: str | None = setting(None, "A folder for TensorBoard logs.")
    verbose: int = setting(0, "1 prints the logs.")
    seed: int | None = setting(None, "Seeds the model, its env and the global generators.", optional(count(0)))
    device: th.device = setting(
        "auto", 'Where the networks go: `"cpu"`, `"cuda"`, `"mps"` or `"auto"`.', lambda _, device: get_device(device)
    )
    compile: bool = setting(
        False, "Runs each update as one compiled graph, which saves time in runs of more than a few minutes.", flag
    )
    distributed: bool = setting(
        False, "Under `torchrun`, the processes train this one model together.", flag, fixed_by="networks"
    )

    #: The table of settings, filled in for each subclass.
    SETTINGS: ClassVar[dict[str, Setting]]
    #: Entries of ``policy_kwargs`` whose defaults differ from the policy's own.
    default_policy_kwargs: ClassVar[Mapping[str, Any]] = {}
    #: SB3's arguments that we lack, with the values that ask for what we do anyway.
    _sb3_defaults: ClassVar[dict[str, Any]] = {}

    def check_settings(self) -> None:
        """Refuse bad settings, and bring the rest to their plain form. Extend it for rules that span several."""
        for name, entry in self.SETTINGS.items():
            setattr(self, name, entry.checked(name, getattr(self, name)))

    def saved_settings(self) -> dict[str, Any]:
        """Internal: the policy and the settings, as a checkpoint holds them.

        Every default is written out, so that a later release may change one and still open the file.
        """
        self.check_settings()
        self._follow_learning_rate()
        settings = {name: getattr(self, name) for name in self.SETTINGS if name != "device"} | self._built_from
        settings["policy_kwargs"] = self.policy_class.option_defaults() | settings["policy_kwargs"]  # type: ignore[attr-defined]
        settings["learning_rate"] = storable_schedule("lr_schedule", self.lr_schedule)
        policy_names = {policy_class: name for name, policy_class in self.policy_aliases.items()}
        return {"policy": policy_names.get(self.policy_class, self.policy_class), **settings}

    @classmethod
    def defaults_given(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Internal: the defaults that depend on other settings, when these have been chosen."""
        defaults = {name: entry.default for name, entry in cls.SETTINGS.items()}
        return cls._dependent_defaults({**defaults, **settings})

    def _take_settings(self, policy: str | type[MultiAgentPolicy], given: Mapping[str, Any]) -> None:
        defaults = {name: entry.default for name, entry in self.SETTINGS.items()}
        values: dict[str, Any] = {**defaults, **self.defaults_given(given), **given}
        if isinstance(policy, str):
            check_choice("policy", policy, self.policy_aliases)
        self._init_sb3(policy, values["device"], values["verbose"])
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, MultiAgentPolicy)):
            raise ValueError(f"policy must be one of {list(self.policy_aliases)}, not {self.policy_class!r}.")
        for name, value in values.items():
            setattr(self, name, value)
        self._scheduled_rate: object = None
        #: The settings that a part has been built from, as they were then.
        self._built_from: dict[str, Any] = {}
        self.check_settings()
        own_norm = {"layer_norm": False} if self.policy_kwargs.get("batch_norm") else {}  # The two exclude each other.
        self.policy_kwargs = {**self.default_policy_kwargs, **own_norm, **self.policy_kwargs}
        self._follow_learning_rate()

    @abstractmethod
    def _init_sb3(self, policy: Any, device: th.device | str, verbose: int) -> None:
        """Run SB3's constructor, without an env: it would check that against a single agent's rules."""

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on other settings."""
        return {}

    def _fix_settings(self, part: str) -> None:
        """Keep a copy of the settings that ``part`` was built from, to tell when the user changes one in vain."""
        for name, entry in self.SETTINGS.items():
            if entry.fixed_by == part:
                self._built_from[name] = copy.deepcopy(getattr(self, name))

    def _refuse_changed_settings(self) -> None:
        for name, value in self._built_from.items():
            if Encoder().encode(getattr(self, name)) != Encoder().encode(value):
                raise ValueError(
                    f"{name} has changed since the model was built from it, which has no effect. "
                    f"Set it back to {value!r}, or build a new model."
                )

    def _follow_learning_rate(self) -> None:
        """SB3's users change the rate through either attribute, so only a new ``learning_rate`` resets the schedule."""
        if self.learning_rate is not self._scheduled_rate:
            self.learning_rate = self._scheduled_rate = storable_schedule("learning_rate", self.learning_rate)
            self.lr_schedule = as_sb3_schedule(self.learning_rate)
