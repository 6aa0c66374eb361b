"""Running statistics that live in the policy, so that they are saved and deployed with it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.losses import horizon
from sb3_marl.spaces.groups import Group, group_numbers
from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import ACTING, STATE, Block, JointObservation, Roster, all_set
from sb3_marl.spaces.tensors import Observations, to_device

#: A deviation below this share of the mean is float32's rounding: two to four units in the last place.
_RELATIVE_NOISE = 2.0**-22
#: A deviation below this is float64's rounding of a value that is meant to be 0, such as sin(pi).
_ABSOLUTE_NOISE = 1e-15
_MOST_WAITING_VALUES = 2**14


def _inverse_deviation(variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """``1 / sqrt(variance)``, and 0 for a feature that has varied by no more than rounding."""
    noise = np.maximum(_RELATIVE_NOISE * np.abs(mean), _ABSOLUTE_NOISE)
    return 1 / np.sqrt(np.where(variance > noise * noise, variance, np.inf))


class Moments(nn.Module):
    """The running mean and deviation of the values that each agent has had while it acted, pooled within its group.

    ``shift`` and ``scale`` (``[agents, features, 1]``) start as 0 and 1, and ``update`` leaves them alone.
    A feature that has not varied has no known unit, and any scale but 0 would make its unit matter. So it is
    ignored, with a scale of 0, until it varies.

    The bookkeeping is done in NumPy, whose small operations cost a fraction of torch's.

    :param measured: the features to normalise; the others pass unchanged.
    :param centred: False only divides by the root mean square, which keeps a reward's sign.
    """

    shift: th.Tensor
    scale: th.Tensor
    #: Set if several columns of a value share the statistics of one feature.
    feature_of_column: th.Tensor | None
    takes_packed_batches = True
    #: Normalised values are clipped to this size.
    limit = 10.0
    #: The first release gave every variance below the first number the second as its scale.
    _old_floor = (1e-8, 1.0)
    #: The least variance that a feature is taken to have.
    _variance_floor = 0.0

    def __init__(self, group_of_agent: Sequence[int], measured: np.ndarray, centred: bool = True) -> None:
        super().__init__()
        shape = (len(group_of_agent), len(measured))
        self.centred = centred
        # The count, the sum and the sum of squares. In float64 they stay more precise than their float32 inputs.
        # They are no buffer, so that they stay on the CPU: NumPy updates them, and Apple's GPUs have no float64.
        self.sums = th.zeros(*shape, 3, dtype=th.float64)
        self.register_state_dict_post_hook(_save_sums)
        self.register_load_state_dict_pre_hook(_load_sums)
        self.register_buffer("shift", th.zeros(*shape, 1))
        self.register_buffer("scale", th.ones(*shape, 1))
        self.register_buffer("feature_of_column", None, persistent=False)
        self._measured = measured[:, None]
        self._group = np.unique(group_of_agent, return_inverse=True)[1]
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []

    def update(self, values: np.ndarray, acting: np.ndarray) -> None:
        """Add ``[batch, agents, features]`` values, where ``acting`` (``[batch, agents]``) is set."""
        # Adding one step takes about as long as adding a hundred, so small batches wait until the sums are read.
        self._waiting.append((values.copy(), acting.copy()))
        if len(self._waiting) * values.size >= _MOST_WAITING_VALUES:
            self._add_waiting()

    def fade(self, factor: float) -> None:
        """Let all values so far count by ``factor`` less, beside those to come."""
        self._add_waiting()
        self.sums.mul_(factor)

    def settle(self, count: int) -> None:
        """Let the values so far count as at least this many."""
        counts, _, _ = self._statistics()
        if counts.any():
            self.fade(max(count / counts.max(), 1.0))

    def refresh(self, only_blind: bool = False) -> None:
        """Set ``shift`` and ``scale`` from the sums.

        :param only_blind: do so only for the agents that ignore all their features.
        """
        count, mean, variance = self._statistics()
        old_shift = self.shift.cpu().numpy()
        old_scale = self.scale.cpu().numpy()
        scale = _inverse_deviation(np.maximum(variance, self._variance_floor), mean)

        # Weights that were trained for a scale keep it: when rounding in long sums hides a small spread, and when a
        # checkpoint's scale comes from the old floor. A shift of 0 means that there has been no refresh.
        floor, floored_scale = self._old_floor
        at_old_floor = (old_scale == floored_scale) & (variance <= floor)
        keep_scale = (old_shift != 0) & ((scale == 0) | at_old_floor)

        changed = self._measured & (count > 0)
        if only_blind:
            changed &= ~(self._measured & (old_scale > 0)).any(axis=1, keepdims=True)
        self.shift.copy_(th.from_numpy(np.where(changed, mean, old_shift).astype(np.float32)))
        self.scale.copy_(th.from_numpy(np.where(changed & ~keep_scale, scale, old_scale).astype(np.float32)))

    def ignore_unseen(self) -> None:
        """Ignore the features that have no statistics yet, which would otherwise pass in the env's units."""
        count, _, _ = self._statistics()
        unseen = th.as_tensor(self._measured & (count == 0), device=self.scale.device)
        self.scale.masked_fill_(unseen, 0.0)

    def scale_ignored(self, values: np.ndarray, acting: np.ndarray) -> None:
        """Scale each ignored feature by how far these values are from its constant. The arguments are ``update``'s."""
        old_scale = self.scale.cpu().numpy()
        if old_scale.all():
            return
        shift = self.shift.cpu().numpy()
        distances = np.subtract(values[..., None], shift, dtype=np.float64) * acting[..., None, None]
        count = self._pooled(acting.sum(0))[:, None, None]
        variance = self._pooled(np.square(distances).sum(0)) / np.maximum(count, 1)
        scale = np.where(old_scale == 0, _inverse_deviation(variance, shift), old_scale)
        self.scale.copy_(th.from_numpy(scale.astype(np.float32)))

    def deviations(self) -> np.ndarray:
        """``[agents, features]``, from the sums as they are now. If not ``centred``, the root mean squares."""
        _, _, variance = self._statistics()
        return np.sqrt(np.maximum(variance[..., 0], 0.0))

    def forward(self, values: th.Tensor, agents: th.Tensor | None = None) -> th.Tensor:
        """Standardised ``[agents, features, batch]`` values.

        :param agents: whose statistics each row takes, if the rows are not one for each agent.
        """
        shift = self.shift
        scale = self.scale
        if agents is not None:
            shift = shift[agents]
            scale = scale[agents]
        if self.feature_of_column is not None:
            shift = shift.index_select(1, self.feature_of_column)
            scale = scale.index_select(1, self.feature_of_column)
        return (values - shift).mul_(scale).clamp_(-self.limit, self.limit)

    def units(self, observations: Observations | None = None) -> tuple[th.Tensor, th.Tensor]:
        """The ``[agents, 1]`` shift and scale of a lone feature, for the rows of these observations if packed."""
        if observations is None:
            return self.shift[:, 0], self.scale[:, 0]
        return observations.for_rows(self.shift[:, 0]), observations.for_rows(self.scale[:, 0])

    def copy_for(self, agent: int) -> "Moments":
        """A copy of one agent's statistics."""
        own = Moments([0], self._measured[:, 0], self.centred)
        own.load_state_dict({name: tensor[agent : agent + 1] for name, tensor in self.state_dict().items()})
        own.feature_of_column = None if self.feature_of_column is None else self.feature_of_column.clone()
        own.limit = self.limit
        return own

    def _add_waiting(self) -> None:
        if not any(values.size for values, _ in self._waiting):
            return
        values, acting = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting.clear()
        n_rows, n_agents, n_features = values.shape
        size = n_agents * n_features
        sums = self.sums.numpy()
        # Each row holds x, x² and 1, where the agent acts. The first one holds the old sums.
        terms = np.empty((1 + n_rows, 2 * size + n_agents))
        terms[0] = np.concatenate([sums[..., 1].ravel(), sums[..., 2].ravel(), sums[:, 0, 0]])
        counted = values if all_set(acting) else values * acting[..., None]
        terms[1:, :size] = counted.reshape(n_rows, size)
        np.square(terms[1:, :size], out=terms[1:, size : 2 * size])
        terms[1:, 2 * size :] = acting
        # Row after row is added to the old sums, so the rounding is the same whenever this is called.
        totals = terms.sum(0)
        sums[..., 0] = totals[2 * size :, None]
        sums[..., 1] = totals[:size].reshape(n_agents, n_features)
        sums[..., 2] = totals[size : 2 * size].reshape(n_agents, n_features)

    def _statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The count, the mean and the variance of each agent's group, ``[agents, features, 1]`` each."""
        self._add_waiting()
        sums = self._pooled(self.sums.numpy())
        count = sums[..., :1]
        averages = sums / np.where(count > 0, count, 1.0)
        mean = averages[..., 1:2] if self.centred else np.zeros_like(count)
        return count, mean, averages[..., 2:] - mean * mean

    def _pooled(self, by_agent: np.ndarray) -> np.ndarray:
        """Each agent's row, replaced by the total of its group."""
        if self._group.max() + 1 == len(self._group):
            return by_agent
        by_group = np.zeros_like(by_agent)
        np.add.at(by_group, self._group, by_agent)
        return np.asarray(by_group[self._group])


def _save_sums(moments: Moments, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    moments._add_waiting()
    state[f"{prefix}sums"] = moments.sums
    for name in ("shift", "scale"):  # These follow the sums, as in saved files.
        state[prefix + name] = state.pop(prefix + name)


def _load_sums(
    moments: Moments, state: dict[str, Any], prefix: str, _metadata: object, _strict: bool, *problems: list[str]
) -> None:
    missing_keys, _, errors = problems
    moments._add_waiting()
    sums = state.pop(f"{prefix}sums", None)
    if sums is None:
        missing_keys.append(f"{prefix}sums")
    elif sums.shape != moments.sums.shape:
        errors.append(f"size mismatch for {prefix}sums: {tuple(sums.shape)}, not {tuple(moments.sums.shape)}.")
    else:
        moments.sums.copy_(sums)


class SharedMoments(Moments):
    """Several columns of a value count as one feature, and share its statistics.

    :param feature_of_column: a label for each column. Columns with the label 0 are left alone.
    """

    def __init__(self, group_of_agent: Sequence[int], feature_of_column: np.ndarray) -> None:
        labels = np.union1d([0], feature_of_column)
        super().__init__(group_of_agent, labels > 0)
        self._features = np.searchsorted(labels, feature_of_column)
        self.feature_of_column = th.tensor(self._features, dtype=th.int64)

    def update(self, values: np.ndarray, acting: np.ndarray) -> None:
        self._add_columns(values, np.broadcast_to(acting[..., None], values.shape))

    def _add_columns(self, values: np.ndarray, counted: np.ndarray) -> None:
        """Add ``[batch, agents, columns]`` values, where ``counted``, of the same shape, is set."""
        values = np.multiply(values, counted, dtype=np.float64)
        by_column = np.stack([counted.sum(0), values.sum(0), (values * values).sum(0)], axis=-1)
        sums = np.zeros(self.sums.shape)
        np.add.at(sums.swapaxes(0, 1), self._features, by_column.swapaxes(0, 1))
        self.sums.add_(th.from_numpy(sums))


def plain_moments(group_of_agent: Sequence[int], block: Block) -> Moments:
    """Statistics for each measured entry of the block's observations on its own."""
    return Moments(group_of_agent, block.observation.measured)


class ObservationNormalizer(nn.Module):
    """Standardises Box observations, and the state. Agents that share an actor share statistics."""

    takes_packed_batches = True

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        with_state: bool,
        make_moments: Callable[[Sequence[int], Block], Moments] = plain_moments,
    ) -> None:
        super().__init__()
        numbers = group_numbers(groups)
        self._roster = roster
        #: The same as ``blocks``, typed and quicker to walk.
        self.moments = [make_moments(numbers[block.rows], block) for block in roster.blocks]
        self.blocks = nn.ModuleList(self.moments)
        self.state = Moments([0], np.ones(roster.state_size * roster.n_frames, bool)) if with_state else None
        self._all_moments = self.moments if self.state is None else [*self.moments, self.state]

    def update(self, observation: JointObservation) -> None:
        acting = observation[ACTING]
        for moments, block in zip(self.moments, self._roster.blocks, strict=True):
            if block.observation.size:
                moments.update(observation[block.keys[VECTOR]], acting[:, block.rows])
        if self.state is not None and STATE in observation:
            self.state.update(observation[STATE][:, None], np.ones_like(acting[:, :1]))

    def refresh(self, only_blind: bool = False) -> None:
        for moments in self._all_moments:
            moments.refresh(only_blind)

    def ignore_unseen(self) -> None:
        for moments in self._all_moments:
            moments.ignore_unseen()

    def settle(self, n_steps: int) -> None:
        """Let the steps so far count as at least this many, so that the next ones move the statistics slowly."""
        for moments in self.moments:
            moments.settle(n_steps)

    def scale_ignored(self, observation: JointObservation) -> None:
        for moments, block in zip(self.moments, self._roster.blocks, strict=True):
            if block.observation.size:
                moments.scale_ignored(observation[block.keys[VECTOR]], observation[ACTING][:, block.rows])

    def forward(self, observations: Observations) -> Observations:
        packing = observations.packing
        agents = [None] * len(self.moments) if packing is None else packing.agents_in_block
        by_block = zip(self.moments, observations.vectors, agents, strict=True)
        vectors = [moments(raw, own_agents) for moments, raw, own_agents in by_block]
        state = observations.state
        if self.state is not None and state is not None:
            state = self.state(state)
        return observations._replace(vectors=vectors, state=state)


class RewardRange:
    """Each agent's lowest and highest reward so far. The range holds 0, which is what an ended agent earns.

    It bounds the values that targets bootstrap from. A critic is never trained at some of those observations, such as
    the last one before a time limit. It only extrapolates there, and each update can feed that error back.
    """

    def __init__(self) -> None:
        #: ``[agents, 2]`` in the env's units, and the number of joint steps that they come from.
        self._extremes = np.zeros((1, 2), np.float32)
        self.n_steps = 0
        self._waiting: list[np.ndarray] = []

    def update(self, rewards: np.ndarray) -> None:
        """:param rewards: ``[batch, agents]``"""
        self.n_steps += len(rewards)
        # As in ``Moments``, small batches wait until the range is read.
        self._waiting.append(rewards.copy())
        if len(self._waiting) * rewards.size >= _MOST_WAITING_VALUES:
            self._add_waiting()

    def value_bounds(
        self, to_critic_units: Callable[[th.Tensor], th.Tensor], device: th.device, gamma: float
    ) -> th.Tensor:
        """``[low, high]`` over all agents, in the critics' units: the extreme rewards, earned for ever."""
        self._add_waiting()
        extremes = to_critic_units(to_device(self._extremes, device))
        return th.stack(th.aminmax(extremes)) * horizon(gamma)

    def state_dict(self) -> dict[str, Any]:
        self._add_waiting()
        return {"reward_range": {"extremes": self._extremes, "n_steps": self.n_steps}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._extremes = state["reward_range"]["extremes"]
        self.n_steps = state["reward_range"]["n_steps"]
        self._waiting.clear()

    def _add_waiting(self) -> None:
        if self._waiting:
            rewards = np.concatenate(self._waiting)
            self._waiting.clear()
            low = np.minimum(self._extremes[:, 0], rewards.min(0, initial=0))
            high = np.maximum(self._extremes[:, 1], rewards.max(0, initial=0))
            self._extremes = np.array([low, high], np.float32).T
