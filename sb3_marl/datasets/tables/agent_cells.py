"""Checks one agent's cells for one part of its steps, and gives them the form of its space."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.comparisons import ROUNDING
from sb3_marl.spaces.layouts import Leaf, leaves_of, nest
from sb3_marl.spaces.roster import AgentID, agent_context

#: Without an ``action_space``, whole numbers up to this size are choices.
_LARGEST_CHOICE = 64


@dataclass(frozen=True)
class AgentCells:
    #: ``[steps, columns]``, with NaN for an empty cell, and the columns' names.
    values: np.ndarray
    names: list[str]
    #: The numbers of all rows of the table, and which of them these steps are from.
    row_numbers: np.ndarray
    places: np.ndarray
    agent: AgentID

    def without_unused(self, part: str) -> Self:
        """Agents may differ in size. A column that is empty in all of an agent's rows is no part of its steps."""
        is_empty = np.isnan(self.values)
        is_used = ~is_empty.all(axis=0)
        if part != "action_mask" and not is_used.any():
            is_used[:] = True
        is_empty &= is_used
        self._refuse(is_empty, ". Fill it in, or delete the row if the agent did not act at that step")
        if is_used.all():
            return self
        names = [name for name, used in zip(self.names, is_used, strict=True) if used]
        return replace(self, values=self.values[:, is_used], names=names)

    def could_be_choices(self) -> bool:
        return bool(np.all(self.values == np.rint(self.values)) and np.abs(self.values).max() <= _LARGEST_CHOICE)

    def as_part(self, part: str, space: spaces.Space | None, are_choices: bool) -> dict[str, Any]:
        """The entry of ``AgentSteps`` for this part of a step.

        :param are_choices: whether actions without a space are discrete.
        """
        values = self.values
        if part == "reward":
            return {"rewards": values[:, 0]}
        if part in ("terminated", "action_mask"):
            self._refuse((values != 0) & (values != 1), ", which is no flag. Write true or false, or 1 or 0")
            if part == "terminated":
                return {"terminated": values[:, 0] > 0}
            return {"action_masks": values > 0} if self.names else {}
        if space is not None:
            return {f"{part}s": self._in_space(part, space)}
        if part == "action" and are_choices:
            self._refuse(values != np.rint(values), ", but an action with a mask is a whole number")
            return {"actions": values.astype(np.int64).squeeze(1) if len(self.names) == 1 else values.astype(np.int64)}
        return {f"{part}s": values}

    def _in_space(self, part: str, space: spaces.Space) -> Any:
        with agent_context(f"{part} space", self.agent):
            leaves = leaves_of(space)
        sizes = [int(np.prod(leaf.shape)) for leaf in leaves]
        if sum(sizes) != len(self.names):
            raise ValueError(
                f"agent {self.agent!r} has {len(self.names)} columns for its {part}, but its space, {space}, has "
                f"{sum(sizes)} entries. Name a column for each"
            )
        by_leaf = list(zip(leaves, np.split(self.values, np.cumsum(sizes)[:-1], axis=1), strict=True))
        # Observations often stray outside their declared bounds, and that does no harm.
        is_outside = np.hstack([_is_outside(leaf, values, part == "action") for leaf, values in by_leaf])
        self._refuse(is_outside, f", which is outside {space}. Correct it, or widen {part}_space")
        arrays = (
            values.reshape(-1, *leaf.shape).astype(np.float32 if _is_float(leaf) else leaf.space.dtype, copy=False)
            for leaf, values in by_leaf
        )
        return nest(space, arrays)

    def _refuse(self, is_bad: np.ndarray, problem: str) -> None:
        """Name the first bad cell in the table's order."""
        if is_bad.any():
            bad_steps = np.flatnonzero(is_bad.any(axis=1))
            step = bad_steps[self.places[bad_steps].argmin()]
            column = is_bad[step].argmax()
            value = self.values[step, column]
            content = "is empty" if np.isnan(value) else f"holds {value:g}"
            row = self.row_numbers[self.places[step]]
            raise ValueError(f"row {row}, column {self.names[column]!r} {content}{problem}")


def _is_float(leaf: Leaf) -> bool:
    return bool(leaf.space.dtype.kind == "f")


def _is_outside(leaf: Leaf, values: np.ndarray, minds_bounds: bool) -> np.ndarray:
    if not leaf.is_box:
        return np.asarray(
            (values != np.rint(values)) | (values < leaf.first) | (values >= leaf.first + leaf.categories)
        )
    if minds_bounds:
        inside = values.clip(leaf.space.low.ravel(), leaf.space.high.ravel())
        return np.asarray(~np.isclose(values, inside if _is_float(leaf) else np.rint(inside), atol=ROUNDING))
    return np.zeros(values.shape, bool) if _is_float(leaf) else np.asarray(values != values.astype(leaf.space.dtype))
