"""Reads the policy option ``net_arch``."""

from collections.abc import Mapping, Sequence

from sb3_marl.utils.validation import check_count

DEFAULT_WIDTHS = (64, 64)
#: Hidden widths for actors and critics alike, or for each by its key.
NetArch = Sequence[int] | Mapping[str, Sequence[int]]


def split_net_arch(net_arch: NetArch | None) -> tuple[list[int], list[int]]:
    """The actors' hidden widths, and the critics'."""
    if net_arch is None:
        net_arch = DEFAULT_WIDTHS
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
