"""An env's agents, their spaces, and the arrays that carry them through a ``VecEnv``. Internal."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.comparisons import lies_within, same_shape, same_space
from sb3_marl.spaces.layouts import MASK_KEY, VECTOR, ActionLayout, ObservationLayout, Shape
from sb3_marl.spaces.masks import allowed_actions, other_mask_keys
from sb3_marl.spaces.sets.sizes import with_sizes
from sb3_marl.utils.validation import listing, suggest

AgentID = Hashable
#: A flat dict of arrays. Each has an axis for envs, then (except the state) one for agents.
JointObservation = dict[str, np.ndarray]

#: Who chooses an action now.
ACTING = "team.present"
#: Who is in the game without choosing now, and has an observation for critics to see. Only envs with turns have it.
WAITING = "team.waiting"
STATE = "team.state"
#: Only a ``PackedRoster`` has it: the agent at each packed index.
MEMBERS = "team.members"
#: The id of the only agent of a Gymnasium env.
SOLO_AGENT = "agent_0"


def all_set(flags: np.ndarray | np.bool_) -> bool:
    """``flags.all()``, which takes four times as long on the small arrays of a step."""
    return bool(np.count_nonzero(flags) == flags.size)


@contextmanager
def agent_context(what: str, agent: AgentID, when: str = "") -> Iterator[None]:
    """Begin the message of a layout's error ("has shape ...") with whose value it was."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The {what} of agent {agent!r}{when} {error}.") from None


@dataclass(frozen=True, eq=False)
class Block:
    """Agents with equal spaces, which share arrays."""

    index: int
    agents: tuple[AgentID, ...]
    observation: ObservationLayout
    action: ActionLayout
    #: The block's place among the roster's agents, and within the joint action.
    rows: slice
    columns: slice

    def __len__(self) -> int:
        return len(self.agents)

    @cached_property
    def keys(self) -> dict[str, str]:
        """The joint observation's key for each field of the layout."""
        fields = [VECTOR] if self.observation.size else []
        fields += self.observation.image_shapes
        return {field: f"block{self.index}.{field}" for field in fields}

    @cached_property
    def mask_key(self) -> str | None:
        return f"block{self.index}.mask" if self.action.categories else None

    def actions_in(self, joint: np.ndarray) -> np.ndarray:
        """A ``[..., agents, action size]`` view of a joint action."""
        return joint[..., self.columns].reshape(*joint.shape[:-1], len(self.agents), self.action.size)


class Roster:
    """Agents in the env's order, except that those with equal spaces are moved together.

    :param agent_spaces: each agent's observation space and action space.
    :param state_size: entries in the env's global state; 0 if it has none.
    :param solo: whether this is a Gymnasium env, whose user passes arrays and not dicts of agents.
    :param n_frames: how many frames ``VecFrameStack`` joins.
    :param has_turns: whether observations tell who is ``WAITING``.
    :param state_is_others: the agents are one side of a larger env, and the state is what the other sides observe.
    :param mask_keys: the declared observation keys, apart from ``"action_mask"``, that may be read as action masks. By
        default, their names decide. A saved team brings its own, so that it acts as it was trained.
    :param from_logs: it describes logs, which do not tell an env's exact bounds. So more envs fit it.
    :param env_agents: the env's ``possible_agents``, if those are more than these agents or in another order.
    """

    def __init__(
        self,
        agent_spaces: Mapping[Any, tuple[spaces.Space, spaces.Space]],
        state_size: int = 0,
        solo: bool = False,
        n_frames: int = 1,
        has_turns: bool = False,
        state_is_others: bool = False,
        mask_keys: Collection[str] | None = None,
        from_logs: bool = False,
        env_agents: Sequence[AgentID] | None = None,
    ) -> None:
        self.from_logs = from_logs
        self.has_turns = has_turns
        self.state_is_others = state_is_others
        self.agent_spaces = {plain_id(agent): sized_spaces(agent, *pair) for agent, pair in agent_spaces.items()}
        self.env_agents = tuple(env_agents or self.agent_spaces)
        self.state_size = state_size
        self.solo = solo
        self.n_frames = n_frames
        self.blocks = _make_blocks(self.agent_spaces)
        named_as_masks = {key for block in self.blocks for key in other_mask_keys(block.observation.space)}
        self.mask_keys = sorted(named_as_masks if mask_keys is None else named_as_masks.intersection(mask_keys))
        #: Observation keys that are named like action masks, but are only inputs for this team.
        self.plain_keys = named_as_masks.difference(self.mask_keys)
        if n_frames > 1:
            self.blocks = [replace(b, observation=b.observation.frame_stacked(n_frames)) for b in self.blocks]
        self.agents = tuple(agent for block in self.blocks for agent in block.agents)
        self.index = {agent: index for index, agent in enumerate(self.agents)}
        self._places = {agent: (block, index) for block in self.blocks for index, agent in enumerate(block.agents)}
        #: Whether any agent observes a Sequence or a Graph.
        self.has_sets = any(block.observation.frame.padding.sets for block in self.blocks)
        self.action_size = self.blocks[-1].columns.stop

    def __len__(self) -> int:
        return len(self.agents)

    def locate(self, agent: AgentID) -> tuple[Block, int]:
        """The agent's block, and its position there."""
        if agent not in self._places:
            raise ValueError(f"Unknown agent {agent!r}. {suggest(agent, self.agents)}")
        return self._places[agent]

    def with_spaces(self, agent_spaces: Mapping[Any, tuple[spaces.Space, spaces.Space]]) -> "Roster":
        """The same agents, with other spaces."""
        flags = self.solo, self.n_frames, self.has_turns, self.state_is_others
        return Roster(agent_spaces, self.state_size, *flags, self.mask_keys, self.from_logs, self.env_agents)

    def places_in_env(self, agents: Sequence[AgentID]) -> list[int]:
        """Where these agents are in ``env_agents``."""
        places = {agent: place for place, agent in enumerate(self.env_agents)}
        return [places[agent] for agent in agents]

    def columns_of(self, agent: AgentID) -> slice:
        """The agent's part of the joint action."""
        block, index_in_block = self.locate(agent)
        start = block.columns.start + index_in_block * block.action.size
        return slice(start, start + block.action.size)

    def columns_of_all(self, agents: Sequence[AgentID]) -> np.ndarray:
        """The indices of several agents' parts of the joint action."""
        return np.concatenate([np.arange(self.action_size)[self.columns_of(agent)] for agent in agents])

    @cached_property
    def fields(self) -> dict[str, tuple[Shape, type]]:
        """The shape and dtype of each array of one env's observation."""
        fields: dict[str, tuple[Shape, type]] = {ACTING: ((len(self),), np.bool_)}
        if self.has_turns:
            fields[WAITING] = fields[ACTING]
        for block in self.blocks:
            if block.observation.size:
                fields[block.keys[VECTOR]] = (len(block), block.observation.size), np.float32
            for name, shape in block.observation.image_shapes.items():
                fields[block.keys[name]] = (len(block), *shape), np.uint8
            if block.mask_key:
                fields[block.mask_key] = (len(block), block.action.n_logits), np.bool_
        if self.state_size:
            fields[STATE] = (self.state_size * self.n_frames,), np.float32
        return fields

    @cached_property
    def observation_space(self) -> spaces.Dict:
        bounds: dict[type, tuple[float, float]] = {np.bool_: (0, 1), np.uint8: (0, 255), np.float32: (-np.inf, np.inf)}
        return spaces.Dict(
            {key: spaces.Box(*bounds[dtype], shape, dtype) for key, (shape, dtype) in self.fields.items()}
        )

    @cached_property
    def action_space(self) -> spaces.Space:
        layouts = [block.action for block in self.blocks for _ in block.agents]
        if not any(layout.n_continuous for layout in layouts):
            return spaces.MultiDiscrete([n for layout in layouts for n in layout.categories])
        low = np.concatenate([np.append(layout.low, [0] * len(layout.categories)) for layout in layouts])
        high = np.concatenate([np.append(layout.high, [n - 1 for n in layout.categories]) for layout in layouts])
        # The largest float64, which envs write for "no bound", becomes infinity.
        with np.errstate(over="ignore"):
            return spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def blank(self, batch: Shape = ()) -> JointObservation:
        """An observation in which nobody acts, and no action is forbidden."""
        blank: JointObservation = {key: np.zeros(batch + shape, dtype) for key, (shape, dtype) in self.fields.items()}
        for block in self.blocks:
            if block.mask_key:
                blank[block.mask_key].fill(True)
        return blank

    def write(
        self,
        into: JointObservation,
        agent: AgentID,
        observation: Any,
        mask: Any = None,
        when: str = "",
        with_mask: bool = True,
        info: Any = None,
    ) -> None:
        """Copy one agent's observation and action mask into a joint observation.

        :param mask: a mask beside any that the observation holds. Without one, ``info`` may hold it.
        """
        block, index_in_block = self.locate(agent)
        batch = into[ACTING].shape[:-1]
        where = (slice(None), index_in_block) if batch else index_in_block
        try:
            is_packed = not batch and block.observation.is_packed(observation)
            fields = {VECTOR: observation} if is_packed else block.observation.pack(observation, batch)
            for field, array in fields.items():
                into[block.keys[field]][where] = array
        except ValueError as error:
            raise ValueError(f"The observation of agent {agent!r}{when} {error}.") from None
        if not with_mask or not block.mask_key:
            return
        beside = info if mask is None else {MASK_KEY: mask}
        try:
            allowed = allowed_actions(block.action, observation, beside, batch, self.plain_keys)
        except ValueError as error:
            raise ValueError(f"The action mask of agent {agent!r}{when} {error}.") from None
        if allowed is not None:
            into[block.mask_key][where] = allowed

    def copy_observation(self, agent: AgentID, source: JointObservation, into: JointObservation) -> None:
        """Copy one agent's observation, without its mask, between two joint observations of one env."""
        block, index_in_block = self.locate(agent)
        for key in block.keys.values():
            into[key][index_in_block] = source[key][index_in_block]

    def pack(
        self, observations: Mapping[Any, Any], masks: Mapping[Any, Any] | None = None
    ) -> tuple[JointObservation, Shape]:
        """A batched joint observation in which the given agents act, and the batch shape that they had."""
        masks = masks or {}
        for agent in masks:
            self.locate(agent)
        first = next(iter(observations))
        layout = self.locate(first)[0].observation
        with agent_context("observation", first):
            batch = () if layout.is_packed(observations[first]) else layout.batch_shape(observations[first])
        packed = self.blank(batch)
        for agent, observation in observations.items():
            self.write(packed, agent, observation, masks.get(agent))
            packed[ACTING][..., self.index[agent]] = True
        return packed if batch else {key: array[None] for key, array in packed.items()}, batch

    def unpack(self, observation: JointObservation, agent: AgentID, env_indices: Any = slice(None)) -> Any:
        """One agent's observation as its env gave it, for one env or several."""
        block, index_in_block = self.locate(agent)
        fields = {field: observation[key][env_indices, index_in_block] for field, key in block.keys.items()}
        return block.observation.unpack(fields)

    def cast_actions(self, joint: np.ndarray) -> np.ndarray:
        """Joint actions as ``action_space`` holds them: integers if nobody has a continuous one."""
        return joint if isinstance(self.action_space, spaces.Box) else joint.astype(np.int64)

    def split_actions(self, joint: np.ndarray) -> list[Any]:
        """Each agent's action as its env takes it, from one joint action or a batch of them."""
        actions = []
        for block in self.blocks:
            agents_first = block.actions_in(joint).swapaxes(0, -2)
            actions += block.action.unpack_each(agents_first)
        return actions

    def latest(self, observation: JointObservation) -> JointObservation:
        """Drop the older frames of the flags and masks, which ``VecFrameStack`` stacks with the rest."""
        if self.n_frames == 1:
            return observation
        # Observations keep all of their frames, because their shapes in ``fields`` are the stacked ones.
        widths = {key: shape[-1] for key, (shape, _) in self.fields.items()}
        return {key: array[..., -widths[key] :] for key, array in observation.items()}

    def check_values(self, observation: JointObservation, when: str = "", masks: bool = True) -> None:
        """Refuse NaN and infinity, and an agent that must act but may not."""
        for block in self.blocks:
            is_finite = np.isfinite(observation[block.keys[VECTOR]]) if block.observation.size else np.True_
            if not all_set(is_finite):
                agent = block.agents[np.argwhere(~is_finite)[0, 1]]
                raise ValueError(
                    f"The observation of agent {agent!r}{when} holds NaN, infinity or a number too large for "
                    "float32. Make the env return finite numbers."
                )
            if masks and block.mask_key and not all_set(observation[block.mask_key]):
                can_act = block.action.allows_an_action(observation[block.mask_key])
                stuck = observation[ACTING][:, block.rows] & ~can_act
                if stuck.any():
                    raise ValueError(
                        f"The action mask of agent {block.agents[np.argwhere(stuck)[0, 1]]!r}{when} forbids every "
                        "action, but the agent must act. Allow one action, such as doing nothing."
                    )

    def difference(self, other: "Roster") -> str | None:
        """Why a model of this roster cannot take the arrays of ``other``, or None if it can."""
        return self.agents_difference(other) or self._layout_difference(other)

    def agents_difference(self, other: "Roster") -> str | None:
        if set(self.agents) != set(other.agents):
            return f"its agents are {listing(other.agents)}, where the model's are {listing(self.agents)}"
        for agent in self.agents:
            for kind, ours, theirs in zip(
                ("observation", "action"), self.agent_spaces[agent], other.agent_spaces[agent], strict=True
            ):
                if not self.can_use(kind, ours, theirs):
                    return f"agent {agent!r} has the {kind} space {theirs}, where the model's has {ours}"
        if self.n_frames != other.n_frames:
            return f"it stacks {other.n_frames} frames, where the model needs {self.n_frames}"
        return None

    def _layout_difference(self, other: "Roster") -> str | None:
        if self.agents != other.agents:
            return f"its agents come in the order {listing(other.agents)}, the model's as {listing(self.agents)}"
        if [block.agents for block in self.blocks] != [block.agents for block in other.blocks]:
            return "other agents have equal spaces there than in the model"
        if self.has_turns != other.has_turns:
            return "its agents take turns, or the model's do, but not both"
        return None

    def can_use(self, kind: str, own: spaces.Space, other: spaces.Space) -> bool:
        """Whether a model of this roster, with its ``"observation"`` or ``"action"`` space, can take an env's."""
        if not self.from_logs:
            return same_space(own, other)
        return same_space(own, other, same_shape if kind == "observation" else lies_within)

    @property
    def how_to_fit(self) -> str:
        """The advice that goes with a ``difference``."""
        if self.from_logs:
            return "The model was built from logs. Read those with the env's ids, observation_space and action_space."
        return "Build the env with the arguments and wrappers that the model was trained with."


def sized_spaces(
    agent: AgentID, observation_space: spaces.Space, action_space: spaces.Space, metadata: Any = None
) -> tuple[spaces.Space, spaces.Space]:
    """An agent's spaces, with the largest size of each Sequence and Graph: from its env's metadata, or the default."""
    with agent_context("observation space", agent):
        return with_sizes(observation_space, action_space, metadata or {}), action_space


def refuse_sets(roster: Roster, reader: str, fix: str) -> None:
    """For what flattens observations. It would depend on the order of a Sequence or a Graph, and read its padding."""
    for block in roster.blocks:
        if block.observation.frame.padding.sets:
            raise ValueError(
                f"Agent {block.agents[0]!r} observes a Sequence or a Graph, which {reader} cannot read. {fix}"
            )


def plain_id(agent: Any) -> AgentID:
    """The id as a built-in type that equals it, so that a checkpoint can hold it."""
    if isinstance(agent, tuple):
        return tuple(plain_id(part) for part in agent)
    if isinstance(agent, str):
        return str.__str__(agent)
    if isinstance(agent, int | np.integer):
        return int(agent)
    raise ValueError(f"The agent id {agent!r} is a {type(agent).__name__}. Use text, integers or tuples of those.")


def numbered_agents(count: int) -> list[AgentID]:
    """The ids of agents that their env knows only by position."""
    return [f"agent_{index}" for index in range(count)]


def _make_blocks(agent_spaces: Mapping[AgentID, tuple[spaces.Space, spaces.Space]]) -> list[Block]:
    kinds: list[tuple[Sequence[spaces.Space], list[AgentID]]] = []
    for agent, pair in agent_spaces.items():
        for known, agents in kinds:
            if all(map(same_space, known, pair)):
                agents.append(agent)
                break
        else:
            kinds.append((pair, [agent]))

    blocks = []
    row = 0
    column = 0
    for index, ((observation_space, action_space), agents) in enumerate(kinds):
        with agent_context("observation space", agents[0]):
            observation = ObservationLayout(observation_space)
        with agent_context("action space", agents[0]):
            action = ActionLayout(action_space)
        rows = slice(row, row + len(agents))
        columns = slice(column, column + len(agents) * action.size)
        blocks.append(Block(index, tuple(agents), observation, action, rows, columns))
        row = rows.stop
        column = columns.stop
    return blocks
