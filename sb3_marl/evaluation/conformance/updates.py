"""Checks of the contract of ``update``. Most alter the batches, and see whether the trained weights change."""

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch as th
from torch.overrides import TorchFunctionMode

from sb3_marl.buffers.batches import Batch, Minibatch
from sb3_marl.evaluation.conformance.games import MaskedLottery
from sb3_marl.evaluation.conformance.subject import Fault, NotApplicable, Subject, differing_parts
from sb3_marl.policies.on_policy import StochasticPolicy
from sb3_marl.spaces.roster import Roster
from sb3_marl.utils.validation import listing

_READS = (th.Tensor.__bool__, th.Tensor.__float__, th.Tensor.__int__, th.Tensor.item, th.Tensor.tolist, th.Tensor.numpy)


def check_optimizers(subject: Subject) -> None:
    model = subject.trained
    updater = model.updater
    if_rare = f"If that is meant to be rarer than once in {updater.n_updates} updates, pass other settings."
    for name in updater.optimizers:
        if name not in updater.losses:
            raise Fault(f"The optimiser {name!r} never stepped. Call self.updater.step({name!r}, loss). {if_rare}")

    groups = [group for optimizer in updater.optimizers.values() for group in optimizer.param_groups]
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    for name, parameter in model.policy.named_parameters():
        if parameter.requires_grad and id(parameter) not in trained:
            raise Fault(
                f"No optimiser trains policy.{name.partition('.')[0]}. Pass it to add_optimizer, or make it with "
                "add_target, or freeze it with requires_grad_(False)."
            )
    if updater.has_targets and not updater.targets_updated_at:
        raise Fault(f"The target networks never moved. Call self.updater.update_targets(). {if_rare}")
    if "actor" not in differing_parts(subject.build(subject.lottery()), model):
        raise Fault("The actors never changed. See that a loss depends on their outputs, with no detach() between.")


def check_seeds(subject: Subject) -> None:
    def disturb_global_generators(*_: object) -> bool:
        th.rand(1)
        np.random.random()
        random.random()
        return True

    disturbed = subject.run(subject.build(subject.lottery()), disturb_global_generators)
    if differing_parts(subject.trained, disturbed):
        raise Fault(
            "Two runs with one seed differ. Draw noise from the model's generator, as in "
            "th.randn(shape, generator=self.generator), and never from a global one."
        )


class _RefuseReads(TorchFunctionMode):
    """Stops a user's code that takes a value out of a tensor."""

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> Any:
        if func in _READS:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").partition(".")[0] not in ("sb3_marl", "torch"):
                raise Fault(
                    f"An update reads a tensor's value ({caller.f_code.co_filename}, line {caller.f_lineno}), so it "
                    "cannot be compiled. Use th.where in place of a branch, and a Loss's metrics for logs."
                )
        return func(*args, **(kwargs or {}))


def check_side_effects(subject: Subject) -> None:
    model = subject.build(subject.lottery(deaths=True))

    def watched(update: Callable, batch: object) -> None:
        before = _attributes(model)
        with _RefuseReads():
            update(batch)
        changed = [name for name, value in _attributes(model).items() if before.get(name) != value]
        if changed:
            raise Fault(
                f"An update changes self.{changed[0]}, which a compiled update would do only once. Count with "
                "self.updater.every, and hand numbers for the logs to a Loss as its metrics."
            )

    subject.run_wrapped(model, watched)


def _attributes(model: object) -> dict[str, object]:
    """A fingerprint of each attribute, which changes when it is assigned or when it grows."""
    return {
        name: value if isinstance(value, Number) else (id(value), len(value) if isinstance(value, list | dict) else 0)
        for name, value in vars(model).items()
    }


def check_deaths(subject: Subject) -> None:
    def trained(filler: float) -> Any:
        env = subject.lottery(deaths=True)
        roster = env.sb3_marl_roster
        return subject.run_altered(env, lambda batch: _filled(roster, batch, batch.observations.absent > 0, filler))

    parts = differing_parts(trained(0.0), trained(0.5))
    if parts:
        raise Fault(
            f"What is stored for an agent after its death changes the weights of {listing(parts)}. Weight each loss "
            "with its network's averaged(losses, observations), and not with mean() or sum()."
        )


def check_loss_mask(subject: Subject) -> None:
    def trained(filler: float) -> Any:
        env = subject.lottery()

        def with_half_left_out(batch: Any) -> Any:
            left_out = th.zeros_like(batch.observations.counted, dtype=th.bool)
            left_out[:, ::2] = True
            batch = _filled(env.sb3_marl_roster, batch, left_out, filler)
            loss_mask = batch.observations.counted.masked_fill(left_out, 0.0)
            return batch._replace(observations=batch.observations._replace(loss_mask=loss_mask))

        return subject.run_altered(env, with_half_left_out)

    parts = differing_parts(trained(0.0), trained(0.5))
    if parts:
        raise Fault(
            f"Samples that observations.loss_mask leaves out change the weights of {listing(parts)}, which breaks "
            "turn-based games. Weight each loss with its network's averaged(losses, observations), and never by hand."
        )


def _filled(roster: Roster, batch: Batch | Minibatch, where: th.Tensor, filler: float) -> Any:
    """The batch, with nonsense for the agents and samples in the ``[agents, batch]`` flags ``where``."""

    def fill(by_block: list[th.Tensor]) -> list[th.Tensor]:
        pairs = zip(roster.blocks, by_block, strict=True)
        return [tensor.masked_fill(where[block.rows, None], filler) for block, tensor in pairs]

    observations = batch.observations._replace(vectors=fill(batch.observations.vectors))
    batch = batch._replace(observations=observations, actions=fill(batch.actions))
    if isinstance(batch, Batch):
        return batch
    return batch._replace(
        advantages=batch.advantages.masked_fill(where, filler), returns=batch.returns.masked_fill(where, filler)
    )


def check_discounts(subject: Subject) -> None:
    if not subject.is_off_policy:
        raise NotApplicable("the base class computes an on-policy algorithm's returns")
    if not _notices(subject, lambda batch: batch._replace(discounts=batch.discounts / 2)):
        raise Fault(
            "The update ignores batch.discounts, which knows of terminations and of n_steps, as gamma does not. "
            "Use td_target(batch.rewards, batch.discounts, next_values)."
        )


def check_priorities(subject: Subject) -> None:
    if not subject.is_off_policy:
        raise NotApplicable("an on-policy algorithm has no replay buffer")

    def with_importance(batch: Batch) -> Batch:
        return batch._replace(importance=th.linspace(0.1, 1.0, batch.rewards.shape[1], device=batch.rewards.device))

    if not _notices(subject, with_importance):
        raise Fault(
            "The update ignores batch.importance, so prioritized replay would bias it. Weight the critics' loss "
            "with averaged(losses, observations, batch.importance)."
        )


def check_masks(subject: Subject) -> None:
    env = MaskedLottery()
    subject.skip_if_refused(env, "discrete actions")
    model = subject.run(subject.build(env))
    for deterministic in (True, False):
        env.step(model.predict(env.reset(), deterministic=deterministic)[0])
    if env.n_forbidden_actions:
        raise Fault(
            f"The agents took {env.n_forbidden_actions} actions that their masks forbade. "
            "See that the policy obeys observations.masks when it chooses actions."
        )

    # On-policy Q-learning has no use for them: its targets are computed before the update, from allowed actions.
    if not (subject.is_off_policy or isinstance(model.policy, StochasticPolicy)):
        return
    field = "next_observations" if getattr(model.policy, "targets_choose_actions", False) else "observations"

    def without_masks(batch: Any) -> Any:
        return batch._replace(**{field: getattr(batch, field)._replace(masks=[None])})

    if not differing_parts(model, subject.run_altered(MaskedLottery(), without_masks)):
        raise Fault(
            f"The update ignores batch.{field}.masks, so it counts on forbidden actions. Pass batch.{field} to the "
            "policy's methods that turn outputs into actions or probabilities."
        )


def _notices(subject: Subject, alter: Callable[[Batch], Batch]) -> bool:
    """Whether training gives other weights once the batches are altered."""
    return bool(differing_parts(subject.trained, subject.run_altered(subject.lottery(), alter)))
