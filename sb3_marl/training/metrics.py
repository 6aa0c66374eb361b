"""From the ``[agents, batch]`` metrics of off-policy losses to the logs."""

from collections.abc import Mapping, Sequence

import torch as th
from stable_baselines3.common.logger import Logger

from sb3_marl.buffers.batches import Batch
from sb3_marl.diagnostics.episodes import record_per_agent
from sb3_marl.policies.off_policy import ValuePolicy

#: These metrics come in the critics' units, and are logged in the env's.
_VALUES = ("q", "td_target", "credit")


def record_latest(
    latest: Mapping[str, tuple[th.Tensor, Batch]], policy: ValuePolicy, logger: Logger, labels: Sequence[str]
) -> None:
    """Log each metric as the latest update that had it gave it, for the batch beside it."""
    for name, (values, batch) in latest.items():
        counted = batch.observations.counted
        if name in _VALUES:
            values = policy.to_reward_units(values, batch.observations)
        sums = (values * counted).sum(1)
        logger.record(f"train/{name}_mean", (sums.sum() / counted.sum()).item())
        # The rows of a packed batch are no one agent's.
        if name != "td_target" and batch.observations.members is None:
            record_per_agent(logger, f"train/{name}", labels, (sums / counted.sum(1)).cpu().numpy())
        if name == "q":
            _record_actions(logger, policy, batch)


def _record_actions(logger: Logger, policy: ValuePolicy, batch: Batch) -> None:
    parts = []
    blocks = policy.roster.blocks
    for block, rows, actions in zip(blocks, batch.observations.rows_of(blocks), batch.actions, strict=True):
        acting = batch.observations.acting[rows] > 0
        parts.append(actions[:, : block.action.n_continuous].mT[acting].flatten())
    continuous = th.cat(parts)
    if len(continuous) > 1:
        logger.record("train/action_mean", continuous.mean().item())
        logger.record("train/action_std", continuous.std().item())
