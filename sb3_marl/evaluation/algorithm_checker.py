"""``check_algorithm`` and its report."""

import inspect
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sb3_marl.algorithms import check_algorithm_class
from sb3_marl.evaluation.conformance import learning, stability, updates, usage
from sb3_marl.evaluation.conformance.subject import Fault, NotApplicable, Subject
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.settings import options
from sb3_marl.utils.validation import check_choice, check_keys, check_number

#: By name, each check, and what to suspect if training raises an exception in it.
CHECKS: dict[str, tuple[Callable[[Subject], None], str]] = {
    "optimizers": (updates.check_optimizers, "Tensors are [agents, batch], or per block [agents, features, batch]."),
    "seeds": (updates.check_seeds, ""),
    "side effects": (updates.check_side_effects, ""),
    "deaths": (updates.check_deaths, "A batch may hold no sample of an agent."),
    "loss mask": (updates.check_loss_mask, ""),
    "discounts": (updates.check_discounts, ""),
    "priorities": (updates.check_priorities, ""),
    "masks": (updates.check_masks, "If it takes no discrete actions, say so in unsupported_reason."),
    "spaces": (
        usage.check_spaces,
        "Agents with unlike spaces are in separate blocks: handle each, or refuse them in unsupported_reason.",
    ),
    "groups": (usage.check_groups, "Handle agents that share a network, or refuse that in check_settings."),
    "saving": (usage.check_saving, "Declare each argument with setting(), and add networks in build_networks."),
    "resuming": (usage.check_resuming, ""),
    "warm start": (usage.check_warm_start, "Here build_networks is called late, by learn()."),
    "learning": (learning.check_learning, "If it takes only some actions, say so in unsupported_reason."),
    "delayed rewards": (learning.check_delayed_rewards, ""),
    "turns": (learning.check_turns, "A batch may hold no sample of an agent that waits."),
    "time limits": (learning.check_time_limits, ""),
    "stays solved": (stability.check_stability, ""),
}
_LIBRARIES = ("sb3_marl", "stable_baselines3", "torch", "numpy", *sys.stdlib_module_names)


@dataclass(frozen=True, repr=False)
class AlgorithmReport:
    """The result of ``check_algorithm``. It prints as a line for each check."""

    #: By check, what is wrong. Each entry names the cause and the fix.
    errors: dict[str, str]
    #: The names of the checks that found nothing wrong.
    passed: list[str]
    #: By check, why it was not made.
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = []
        for name in CHECKS:
            if name in self.errors:
                lines.append(textwrap.fill(f"FAILED   {name}: {self.errors[name]}", 120, subsequent_indent=" " * 9))
            elif name in self.skipped:
                lines.append(f"skipped  {name}: {self.skipped[name]}")
            elif name in self.passed:
                lines.append(f"passed   {name}")
        verdict = f"Failed: {', '.join(self.errors)}." if self.errors else "No problems found."
        return "\n".join([*lines, "", verdict])


def check_algorithm(
    cls: type[MultiAgentAlgorithm],
    settings: Mapping[str, Any] | None = None,
    *,
    checks: Iterable[str] | None = None,
    effort: float = 1.0,
    verbose: bool = True,
) -> AlgorithmReport:
    """Train an algorithm on tiny games, to see that it learns them and keeps the contract of ``update``.

    As any model with a seed does, this seeds the global random generators.

    :param cls: the algorithm's class.
    :param settings: constructor arguments, in place of the small ones that the checks choose.
    :param checks: the names of the checks to make, as the report shows them. None makes all.
    :param effort: a factor on the steps of training, for an algorithm that learns slowly.
    :param verbose: print the report.
    """
    check_algorithm_class(cls, "check_algorithm's cls")
    settings = options("settings", settings)
    check_keys(cls.__name__, settings, [name for name in inspect.signature(cls).parameters if name != "env"])
    names = [checks] if isinstance(checks, str) else list(CHECKS if checks is None else checks)
    if not names:
        raise ValueError("checks names no check. Leave it out to make all of them.")
    for name in names:
        check_choice("A name in checks", name, CHECKS)
    subject = Subject(cls, settings, check_number("effort", effort, above=True))

    report = AlgorithmReport({}, [], {})
    for name, (check, suspicion) in CHECKS.items():
        if name not in names:
            continue
        try:
            check(subject)
        except NotApplicable as reason:
            report.skipped[name] = str(reason)
        except Fault as fault:
            report.errors[name] = str(fault)
        except Exception as error:
            description = _described(error)
            same = [other for other, text in report.errors.items() if text.startswith(description)]
            if same:
                report.skipped[name] = f"it meets the exception of {same[0]!r}"
            else:
                report.errors[name] = f"{description} {suspicion}".strip()
        else:
            report.passed.append(name)
    if verbose:
        print(report)
    return report


def _described(error: Exception) -> str:
    """The exception, with the last line of the user's code that led to it."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            place = f" in {frame.f_code.co_name} ({frame.f_code.co_filename}, line {line})"
    return f"{type(error).__name__}{place}: {str(error).rstrip('.')}."
