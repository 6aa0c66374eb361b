"""The ``policy_kwargs`` that every policy takes, and how they are checked. An encoder or a subclass adds its own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch as th
from torch import nn

from sb3_marl.policies.encoders import Encoder
from sb3_marl.policies.sb3_options import without_sb3_options
from sb3_marl.spaces.groups import Groups
from sb3_marl.utils.settings import Setting, count, flag, number, optional, options, setting, settings_table
from sb3_marl.utils.validation import check_count, check_keys, check_subclass

_DEFAULT_WIDTHS = (64, 64)
#: Hidden widths for actors and critics alike, or for each by its key.
NetArch = Sequence[int] | Mapping[str, Sequence[int]]

#: The options of every policy that has critics.
POOLED_CRITIC = setting(
    False,
    "Critics average embeddings of the agents in their scope, and do not concatenate them. Their cost then grows "
    "linearly with the number of agents.",
    flag,
)
CRITIC_CLASS = setting(
    None,
    "A torch module of your own, in place of the critics' hidden and output layers. Each of a group's critics is built "
    "as `critic_class(n_inputs, 1, **critic_kwargs)`.",
)
CRITIC_KWARGS = setting(None, "Further arguments of `critic_class`.")


class PolicyOptions:
    """A policy's table of settings. Each becomes an attribute of the policy."""

    #: ``policy_variants`` sets it from the policy's name.
    encoder_class: ClassVar[type[Encoder]] = Encoder

    net_arch: NetArch | None = setting(
        _DEFAULT_WIDTHS,
        'The hidden layers\' widths: a list, or `{"pi": [...], "qf": [...]}` for actors and critics apart. `"vf"` '
        'means the same as `"qf"`.',
    )
    activation_fn: Callable[[], nn.Module] = setting(
        nn.ReLU, "The class of the activation after each hidden layer. It must have no weights."
    )
    layer_norm: bool = setting(False, "Puts LayerNorm after each hidden layer.", flag)
    agent_index: bool = setting(
        False, "Tells a shared actor which agent it acts for. A shared critic is always told.", flag
    )
    actor_class: type[nn.Module] | None = setting(
        None,
        "A torch module of your own, in place of the actors' hidden and output layers. Each group gets one, built as "
        "`actor_class(n_inputs, n_outputs, **actor_kwargs)`, which maps a batch of inputs to outputs.",
    )
    actor_kwargs: dict[str, Any] | None = setting(None, "Further arguments of `actor_class`.")
    optimizer_class: type[th.optim.Optimizer] = setting(
        th.optim.Adam, "The optimiser. It must treat every weight on its own, as Adam and SGD do."
    )
    optimizer_kwargs: dict[str, Any] = setting(
        None,
        "The optimiser's arguments, such as `weight_decay` for an L2 penalty. As in SB3, Adam's `eps` is 1e-5 in the "
        "on-policy algorithms.",
        options,
    )
    message_size: int | None = setting(
        None, "The length of a learned message that each agent sends to its side at each step.", optional(count())
    )
    message_rounds: int = setting(1, "Exchanges of messages in a step. Each carries news one link further.", count())
    message_loss: float = setting(
        0.0, "The probability that one agent misses another's message, in training only.", number(high=1.0)
    )
    message_groups: Groups | None = setting(
        None,
        "The sides that hear each other, written like `policy_groups`. None is all of the model's agents, except that "
        '`critic_scope="role"` keeps its teams apart.',
    )

    # These are settings of some subclasses only.
    n_critics = 0
    batch_norm = False
    pooled_critic = False
    critic_class: type[nn.Module] | None = None
    critic_kwargs: dict[str, Any] | None = None

    @classmethod
    def options(cls) -> dict[str, Setting]:
        """The table of the ``policy_kwargs``."""
        return settings_table(cls) | settings_table(cls.encoder_class)

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        """The default of each of the ``policy_kwargs``, with those that a subclass's own constructor takes."""
        defaults = {name: entry.default for name, entry in cls.options().items()}
        for subclass in reversed(cls.__mro__[: cls.__mro__.index(PolicyOptions)]):
            if "__init__" in vars(subclass):
                parameters = inspect.signature(vars(subclass)["__init__"]).parameters.values()
                defaults |= {each.name: each.default for each in parameters if each.default is not each.empty}
        return defaults

    @classmethod
    def checked_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each of the ``policy_kwargs``."""
        table = cls.options()
        others = {name: value for name, value in given.items() if name not in table}
        check_keys("policy_kwargs", without_sb3_options(others), cls.option_defaults())
        values = {name: entry.checked(name, given.get(name, entry.default)) for name, entry in table.items()}
        check_subclass("optimizer_class", values["optimizer_class"], th.optim.Optimizer)
        for name in ("message_rounds", "message_loss", "message_groups"):
            if values["message_size"] is None and values[name] != table[name].default:
                raise ValueError(f"{name} has no effect without messages. Set message_size too, for example to 16.")
        return values


def split_net_arch(net_arch: NetArch | None) -> tuple[list[int], list[int]]:
    """The actors' hidden widths, and the critics'."""
    if net_arch is None:
        net_arch = _DEFAULT_WIDTHS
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
