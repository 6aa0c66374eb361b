"""Runs a team that ``export_team`` wrote, on NumPy and onnxruntime alone.

    actions, state = load("team").predict(observations, deterministic=True)

Each exported folder holds a copy of this file, so it must import nothing from sb3_marl. That is why it repeats how
``model.predict`` reads observations and masks, and how a head chooses actions.

As in the package, an error about a value is the end of a sentence ("has shape ..."), which the caller begins.
"""

import hashlib
import json
import math
import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Team", "load"]

#: The file that describes a folder, its format, and the newest version of that which this module reads.
DESCRIPTION = "team.json"
FORMAT = "sb3_marl team"
FORMAT_VERSION = 1

Shape = tuple[int, ...]

_MASK_KEY = "action_mask"
#: Where an env puts the observation itself, when it returns a dict that also holds a mask.
_OBSERVATION_KEYS = ("observation", "observations", "obs")
#: Other names of masks: for flags, for flags or a list of actions, and for forbidden actions.
_ALLOWED = "(legal|valid|avail|available|allowed)"
_MASK = "(action|move)s?_?masks?"
_MASK_NAMES = {
    "flags": f"({_ALLOWED}_?)?{_MASK}|legal_?masks?|avail_?actions",
    "list": f"{_ALLOWED}_?(actions|moves)",
    "forbidden": f"(illegal|invalid|unavailable|forbidden)_?(actions|moves|{_MASK})",
}
_TIANSHOU_KEYS = {"agent_id", "obs", "mask"}
_NOT_FINITE = "holds NaN, infinity or a number too large for float32. Pass finite numbers"
_NOT_FINITE_OUTPUTS = "gave NaN or infinity. Check its observation for huge numbers"
_CALLS_WITHOUT_STATE = 10
_MOST_LISTED = 8
#: Messages come from a tanh, which may be rounded up.
_LARGEST_MESSAGE = 1.001


def load(path: str | os.PathLike, *, seed: int | None = None, n_threads: int = 1) -> "Team":
    """Open a folder that ``export_team`` wrote. No code from the folder is run.

    :param path: the folder.
    :param seed: for the samples that ``predict`` draws unless it is ``deterministic``.
    :param n_threads: the threads of each network. Only large ones, such as CNNs, gain from more than one.
    """
    if not (isinstance(n_threads, int) and n_threads > 0):
        raise ValueError(f"n_threads must be a whole number of at least 1, not {n_threads!r}.")
    folder = Path(path).expanduser()
    description = read_description(folder)
    try:
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"its format version is {description['format_version']}, and this runtime reads up to "
                f"{FORMAT_VERSION}. Upgrade sb3_marl, or use the folder's own runtime.py"
            )
        return Team(folder, description, seed, n_threads)
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise ValueError(f"{folder / DESCRIPTION} is damaged ({error!r}). Export the team again.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load the team in {folder}: {error}.") from error


def read_description(folder: Path) -> dict[str, Any]:
    """The contents of a folder's ``team.json``."""
    path = folder / DESCRIPTION
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. Pass the folder that export_team wrote.")
    try:
        description = json.loads(path.read_bytes())
    except ValueError:
        description = None
    if not (isinstance(description, dict) and description.get("format") == FORMAT):
        raise ValueError(f"{path} is damaged, or was not written by export_team. Export the team again.")
    return description


class Team:
    """An exported team, as ``load`` returns it. It keeps no episode's state, so threads can share it."""

    #: The agents that it was trained with.
    agents: list[Hashable]

    def __init__(self, folder: Path, description: Mapping[str, Any], seed: int | None, n_threads: int) -> None:
        blocks = {name: _Block(entry) for name, entry in description["blocks"].items()}
        networks = {
            name: _Network(folder, entry, blocks[entry["block"]], n_threads)
            for name, entry in description["networks"].items()
        }
        self._actors = {
            _hashable(entry["id"]): _Actor(networks[entry["actor"]], entry["index"], entry["needs_mask"], entry["side"])
            for entry in description["agents"]
        }
        #: By role, the actor of its further agents, or the reason why there is none.
        self._roles = {
            role: entry.get("refusal") or _Actor(networks[entry["actor"]], None, entry["needs_mask"], entry["side"])
            for role, entry in description["roles"].items()
        }
        self.agents = list(self._actors)
        possible_agents = [_hashable(agent) for agent in description["possible_agents"]]
        self._flag_places = _FlagPlaces(possible_agents)
        self._n_rounds = max(block.n_rounds for block in blocks.values())
        #: With messages, the agents that another policy played in training. They must neither hear nor be heard.
        self._other_side = set(possible_agents).difference(self.agents) if self._n_rounds else set()
        self._has_warned_of_unheard = False
        self._is_solo = description["single_agent_env"]
        #: Whether the env knows its agents by their position in a sequence.
        self._is_numbered = set(_numbered(len(self.agents))) == set(self.agents) and not self._is_solo
        self._has_lstms = any(block.state_size for block in blocks.values())
        self._has_sets = any(block.sets for block in blocks.values())
        self._calls_without_state: Counter[Hashable] = Counter()
        self._rng = np.random.default_rng(seed)
        # Most programs ask for the same agents at every step, so the arrays for that are kept.
        self._requests = lru_cache(maxsize=32)(self._make_requests)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Choose actions, as the model's ``predict`` does.

        :param observation: ``{agent: observation}`` for any of the agents, single or batched; or, for a Gymnasium env,
            its observation. An actor that a role shares also serves further agents of that role.
        :param state: what the last call returned, or None at first. With LSTMs that is ``{agent: array}``, and it is
            left unchanged. Teams without LSTMs return it as it is.
        :param episode_start: for each env copy, whether all agents forget that state; or ``{agent: flags}``.
        :param deterministic: take the likeliest action and not a sample.
        :param action_masks: ``{agent: mask}``, for envs that put their masks in ``info``.
        :return: the actions, in the form that goes with ``observation``, and the next state.
        """
        observations = self._by_agent(observation, "observation")
        is_sequence = observations is not observation and not self._is_solo
        n_numbered = len(observations if is_sequence else self.agents)
        masks = {} if action_masks is None else self._masks_by_agent(action_masks, n_numbered)
        if not observations:
            return {}, state
        agents = tuple(observations)
        first = agents[0]
        padded = self._padded(observations) if self._has_sets else observations
        batch = self._actor_of(first).network.block.batch_shape(first, padded[first])
        if self._has_lstms:
            self._notice_forgotten_state(first, state, episode_start)
            state = self._state_at_start(state, episode_start, math.prod(batch))

        actions = dict.fromkeys(agents)
        requests = self._requests(agents, batch, threading.get_ident())
        for request in requests:
            request.read_observations(padded)
        if self._n_rounds:
            self._warn_of_unheard(observations)
            self._exchange_messages(requests, observations, state)
        for request in requests:
            mask = request.read_masks(observations, masks, is_sequence)
            request.run(state)
            actions.update(request.choose(mask, None if deterministic else self._rng))

        if observations is observation:
            return actions, state
        if is_sequence:
            return (tuple if isinstance(observation, tuple) else list)(actions.values()), state
        action = actions[first]
        return np.asarray(action) if isinstance(action, int) else action, state

    def speak(self, agent: Hashable, observation: Any, received: Any = (), state: Any = None) -> np.ndarray:
        """One agent's message, for a team that was trained with ``message_size``. Send it to the others.

        :param observation: the agent's own, single or batched.
        :param received: with several rounds, ``{sender: message}`` for each round of this step that is over.
        :param state: what this agent's last ``act`` returned, or None at the start of an episode.
        """
        request, state, n_past_rounds = self._listen(agent, observation, received, state, is_last=False)
        message, _ = request.speak(n_past_rounds, state)[agent]
        return message if request.batch else message[0]

    def act(
        self,
        agent: Hashable,
        observation: Any,
        received: Any,
        state: Any = None,
        deterministic: bool = False,
        action_mask: Any = None,
    ) -> tuple[Any, Any]:
        """One agent's action, from its own observation and the messages that have reached it.

        :param received: ``{sender: message}``, or with several rounds a list of those. Leave out a message that was
            lost. The agent ignores its own, an opponent's, and any that its ``"neighbors"`` exclude.
        :param state: what this agent's last ``act`` returned, or None at the start of an episode.
        :return: the action and the next state.
        """
        if self._has_lstms:
            self._notice_forgotten_state(agent, state, None)
        request, state, _ = self._listen(agent, observation, received, state, is_last=True)
        mask = request.read_masks({agent: observation}, {agent: action_mask}, is_sequence=False)
        request.run(state)
        ((_, action),) = request.choose(mask, None if deterministic else self._rng)
        return action, state

    def __repr__(self) -> str:
        return f"Exported team of {_listing(self.agents)}"

    def _listen(
        self, agent: Hashable, observation: Any, received: Any, state: Any, is_last: bool
    ) -> tuple["_Request", Any, int]:
        """A request for one agent that has heard ``received``, its checked state, and the number of those rounds."""
        actor = self._actor_of(agent)
        block = actor.network.block
        if not block.n_rounds:
            raise ValueError(f"Agent {agent!r} was trained without message_size, so it needs no messages. Use predict.")
        by_round = list(received) if isinstance(received, Sequence) else [received]
        allowed = [block.n_rounds] if is_last else range(block.n_rounds)
        if len(by_round) not in allowed or not all(isinstance(messages, Mapping) for messages in by_round):
            raise ValueError(
                f"This team has message_rounds={block.n_rounds}. Pass a list with {{sender: message}} for each round "
                "that is over: to speak before each round, and to act after the last."
            )
        padded = self._padded({agent: observation})
        batch = block.batch_shape(agent, padded[agent])
        if block.state_size:
            state = self._state_at_start(state, None, math.prod(batch))
        (request,) = self._requests((agent,), batch, threading.get_ident())
        request.read_observations(padded)
        neighbors = block.neighbors(agent, observation, batch)
        for number, messages in enumerate(by_round):
            senders = [sender for sender in messages if sender != agent and sender not in self._other_side]
            senders = [sender for sender in senders if self._actor_of(sender).side == actor.side]
            if neighbors is not None:  # A damaged message from out of range must not stop the listener.
                places = self._flag_places.of(senders, neighbors.shape[1])
                senders = [sender for sender, place in zip(senders, places, strict=True) if neighbors[:, place].any()]
            checked = {sender: block.checked_message(sender, messages[sender], batch) for sender in senders}
            _, query = request.speak(number, state)[agent]
            inbox = _Inbox(checked, self._flag_places)
            request.hear(number, agent, inbox.heard_by(agent, query, neighbors))
        return request, state, len(by_round)

    def _exchange_messages(self, requests: list["_Request"], observations: Mapping[Any, Any], state: Any) -> None:
        for number in range(self._n_rounds):
            talking = [request for request in requests if number < request.block.n_rounds]
            spoken = [(request, *item) for request in talking for item in request.speak(number, state).items()]
            by_side: dict[int, dict[Hashable, np.ndarray]] = {}
            for _, agent, (message, _) in spoken:
                by_side.setdefault(self._actor_of(agent).side, {})[agent] = message
            inboxes = {side: _Inbox(messages, self._flag_places) for side, messages in by_side.items()}
            for request, agent, (_, query) in spoken:
                neighbors = request.block.neighbors(agent, observations[agent], request.batch)
                request.hear(number, agent, inboxes[self._actor_of(agent).side].heard_by(agent, query, neighbors))

    def _warn_of_unheard(self, asked: Mapping[Any, Any]) -> None:
        if self._has_warned_of_unheard:
            return
        sides = {actor.side for actor in map(self._actor_of, asked) if actor.network.block.n_rounds}
        missing = [agent for agent, actor in self._actors.items() if actor.side in sides and agent not in asked]
        if missing:
            self._has_warned_of_unheard = True
            warnings.warn(
                "These agents exchange messages, and hear only those in the same call, which lacks "
                f"{_listing(missing)}. That is right for agents that have left the episode. To run each agent on its "
                "own, use speak and act.",
                stacklevel=3,
            )

    def _actor_of(self, agent: Hashable) -> "_Actor":
        if agent in self._actors:
            return self._actors[agent]
        if agent in self._other_side:
            raise ValueError(
                f"This team is one side, and agent {agent!r} of another would hear its messages. Export the whole "
                "League or MixedTeams, or pass each side's observations in a call of its own, under this team's ids."
            )
        actor = self._roles.get(_role_of(agent))
        if isinstance(actor, _Actor):
            return actor
        if agent == "team.present" or re.fullmatch(r"block\d+\.\w+", str(agent)):
            raise ValueError("An exported team does not take a VecEnv's arrays. Pass {agent: observation}.")
        raise ValueError(f"Unknown agent {agent!r}. {actor or f'Pass a dict with some of {_listing(self.agents)}.'}")

    def _padded(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        """The observations with each Sequence and Graph padded, as the networks take them."""
        padded = {}
        for agent, observation in observations.items():
            block = self._actor_of(agent).network.block
            padded[agent] = block.declared_part(observation)
            try:
                for own in block.sets:
                    padded[agent] = own.pad_within(padded[agent], own.space.path)
            except ValueError as error:
                raise ValueError(f"The observation of agent {agent!r} {error}.") from None
        return padded

    def _make_requests(self, agents: Sequence[Hashable], batch: Shape, thread: int) -> list["_Request"]:
        """One for each block of these agents.

        :param thread: only keys the cache, since threads must not share a request's arrays.
        """
        by_block: dict[_Block, dict[Hashable, _Actor]] = {}
        for agent in agents:
            actor = self._actor_of(agent)
            by_block.setdefault(actor.network.block, {})[agent] = actor
        return [_Request(block, actors, batch) for block, actors in by_block.items()]

    def _by_agent(self, value: Any, name: str) -> Mapping[Any, Any]:
        """``{agent: value}``, also from a Gymnasium env's bare value, or from a sequence with an entry for each."""
        is_mapping = isinstance(value, (dict, Mapping))
        if self._is_solo:
            (agent,) = self.agents
            if not (is_mapping and list(value) == [agent]):
                return {agent: value}
            # The agent's id may also be the only key of its own Dict space.
            block = self._actors[agent].network.block
            space = block.observation_space if name == "observation" else block.action_space
            is_own_key = list(space.parts) == [agent] and not isinstance(value[agent], Mapping)
            return {agent: value} if is_own_key else value
        if is_mapping:
            return value
        if self._is_positional(value) and (len(value) == len(self.agents) or self._serves_sequence(value)):
            return dict(zip(_numbered(len(value)), value, strict=True))
        hint = " reset() returns (observations, infos): pass the first." if isinstance(value, tuple) else ""
        raise ValueError(
            f"{name} must be a dict with an entry for some of {_listing(self.agents)}, "
            f"not a {type(value).__name__}.{hint}"
        )

    def _is_positional(self, value: Any) -> bool:
        is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        return is_sequence and self._is_numbered

    def _serves_sequence(self, value: Any) -> bool:
        """Whether this stands for another number of agents, and is not what ``reset`` has returned."""
        ends_in_dict = len(value) == 2 and isinstance(value[1], Mapping)
        is_from_reset = ends_in_dict and (not isinstance(value[0], Mapping) or self.agents[0] in value[0])
        return isinstance(self._roles.get("agent"), _Actor) and not is_from_reset

    def _masks_by_agent(self, masks: Any, n_agents: int) -> Mapping[Any, Any]:
        if self._is_positional(masks) and (len(masks) != n_agents or any(map(np.isscalar, masks))):
            # All agents' flags are joined, as in sb3-contrib.
            flags = np.array([flag for entry in masks for flag in np.ravel(entry)])
            sizes = [self._actor_of(agent).network.block.action_space.n_options for agent in _numbered(n_agents)]
            if len(flags) != sum(sizes):
                raise ValueError(f"action_masks holds {len(flags)} flags. Pass {sum(sizes)}, or a dict by agent.")
            masks = np.split(flags, np.cumsum(sizes)[:-1])
        by_agent = self._by_agent(masks, "action_masks")
        for agent in by_agent:
            self._actor_of(agent)
        return by_agent

    def _state_at_start(self, state: Any, episode_start: Any, n_envs: int) -> dict[Hashable, np.ndarray]:
        """A copy of the state, with zeros where an episode starts. An agent without an entry starts from zeros too."""
        state = {} if state is None else state
        wrong_state = "state must be None, or what the last call of this method returned for as many observations."
        if not isinstance(state, Mapping):
            raise ValueError(wrong_state)
        starts = {}
        if isinstance(episode_start, Mapping):
            for agent, flags in episode_start.items():
                self._actor_of(agent)
                starts[agent] = _start_flags(flags, n_envs)
        elif episode_start is not None:
            starts = dict.fromkeys(state, _start_flags(episode_start, n_envs))

        started = {}
        for agent, own in state.items():
            own = np.asarray(own, np.float32)
            if own.shape != (n_envs, self._actor_of(agent).network.block.state_size):
                raise ValueError(wrong_state)
            started[agent] = np.where(starts[agent], np.float32(0), own) if agent in starts else own
        return started

    def _notice_forgotten_state(self, agent: Hashable, state: Any, episode_start: Any) -> None:
        starts = episode_start.get(agent, False) if isinstance(episode_start, Mapping) else episode_start
        if state is not None or np.all(starts):
            self._calls_without_state.pop(agent, None)
            return
        self._calls_without_state[agent] += 1
        if self._calls_without_state[agent] == _CALLS_WITHOUT_STATE:
            warnings.warn(
                f"This team has an LSTM, but was asked {_CALLS_WITHOUT_STATE} times in a row without its state, so it "
                "forgets every step. Write: actions, state = team.predict(observations, state), with state = None "
                "after each reset. If each of these calls does start an episode, pass episode_start=True.",
                stacklevel=3,
            )


# Networks.


class _Network:
    """One ONNX file. All of its tensors have the batch first."""

    def __init__(self, folder: Path, entry: Mapping[str, Any], block: "_Block", n_threads: int) -> None:
        name = entry["file"]
        if Path(name).name != name:
            raise ValueError(f"it names the file {name!r}, which is not in the folder")
        contents = (folder / name).read_bytes()
        if hashlib.sha256(contents).hexdigest() != entry["sha256"]:
            raise ValueError(f"{name} is damaged, or is from another export. Copy the whole folder again")
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = n_threads
        self.session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
        self.block = block


def _import_onnxruntime() -> Any:
    # Without this, onnxruntime reports its use to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("An exported team needs onnxruntime. Install it with: pip install onnxruntime") from error
    return onnxruntime


class _Actor(NamedTuple):
    """How one agent is served."""

    network: _Network
    #: Its place among the network's agents, if the network is told that.
    agent_index: int | None
    needs_mask: bool
    #: Only agents with the same number hear each other's messages.
    side: int


class _Request:
    """The steps of a call, for its agents of one block. Arrays have a row for each agent and env, agent by agent.

    Each network is bound to its rows of those arrays once. For an MLP, passing arrays would cost as much as running it.
    """

    def __init__(self, block: "_Block", actors: Mapping[Hashable, _Actor], batch: Shape) -> None:
        self.block = block
        self._actors = actors
        self.batch = batch
        by_network: dict[_Network, list[Hashable]] = {}
        for agent, actor in actors.items():
            by_network.setdefault(actor.network, []).append(agent)
        self._agents = [agent for agents in by_network.values() for agent in agents]

        n_envs = math.prod(batch)
        n_rows = len(actors) * n_envs
        leaves = block.observation_space.leaves
        self._inputs = {leaf.input_name: np.zeros((n_rows, *leaf.shape), leaf.input_dtype) for leaf in leaves}
        self._outputs: dict[str, np.ndarray] = {"outputs": np.zeros((n_rows, block.n_outputs), np.float32)}
        #: Each leaf with a view of its input, in which the agent is the first axis.
        self._leaves = [(leaf, self._by_agent(self._inputs[leaf.input_name])) for leaf in leaves]
        self._indices = np.repeat(
            np.array([actors[agent].agent_index or 0 for agent in self._agents], np.int64), n_envs
        )
        if block.picks_entities:
            self._outputs["visible"] = np.zeros((n_rows, block.action_space.n_options), bool)
        if block.state_size:
            self._inputs["state"] = np.zeros((n_rows, block.state_size), np.float32)
            self._outputs["next_state"] = np.zeros((n_rows, block.state_size), np.float32)
        if block.n_rounds:
            self._inputs["heard"] = np.zeros((n_rows, block.n_rounds * block.message_size), np.float32)
            self._outputs |= {name: np.zeros_like(self._inputs["heard"]) for name in ("messages", "queries")}
        #: The rows whose agents wait for their turn, and only speak.
        self._is_waiting = np.zeros((n_rows, 1), bool)
        self._places = {agent: place for place, agent in enumerate(self._agents)}

        self._bindings = []
        rows = slice(0, 0)
        for network, agents in by_network.items():
            rows = slice(rows.stop, rows.stop + len(agents) * n_envs)
            index = {} if actors[agents[0]].agent_index is None else {"agent_index": self._indices}
            binding = network.session.io_binding()
            for bind, arrays in ((binding.bind_input, self._inputs | index), (binding.bind_output, self._outputs)):
                for name, array in arrays.items():
                    bind(name, "cpu", 0, array.dtype.type, array[rows].shape, array[rows].ctypes.data)
            self._bindings.append((network.session, binding))

    def read_observations(self, observations: Mapping[Any, Any]) -> None:
        """Check the observations, and copy them into the networks' inputs."""
        for leaf, inputs in self._leaves:
            # Most observations are arrays of floats that fit as they are.
            ready_shape = inputs.shape[1:] if leaf.takes_floats and not leaf.path else None
            for place, agent in enumerate(self._agents):
                value = observations[agent]
                if not (type(value) is np.ndarray and value.shape == ready_shape and value.dtype.kind == "f"):
                    try:
                        value = leaf.take(self.block.declared_part(value), self.batch)
                    except ValueError as error:
                        raise ValueError(f"The observation of agent {agent!r} {error}.") from None
                inputs[place] = value
            if leaf.takes_floats:
                self._require(np.isfinite(inputs), "The observation", _NOT_FINITE)

    def read_masks(
        self, observations: Mapping[Any, Any], masks: Mapping[Any, Any], is_sequence: bool
    ) -> np.ndarray | None:
        """A flag for each row and logit, or None if no agent has a mask.

        :param is_sequence: the agents came in a sequence, which cannot leave out one that has ended. If nothing is
            allowed to it, it takes its first action.
        """
        block = self.block
        if not block.choices:
            return None
        if block.may_wait:
            self._is_waiting[:] = False
        mask = None
        for place, agent in enumerate(self._agents):
            try:
                allowed = block.allowed_actions(observations[agent], masks.get(agent), self.batch)
            except ValueError as error:
                raise ValueError(f"The action mask of agent {agent!r} {error}.") from None
            if allowed is not None:
                if mask is None:
                    mask = np.ones((len(self._indices), block.action_space.n_options), bool)
                self._by_agent(mask)[place] = allowed
            elif self._actors[agent].needs_mask:
                raise ValueError(
                    f"Agent {agent!r} was trained with action masks, so without one its action may be illegal. Pass "
                    f"the env's mask as action_masks={{{agent!r}: mask}}, or a mask of ones to allow everything."
                )
        if mask is None:
            return None

        first_options = [options.start for options in block.choices]
        if block.may_wait:
            self._is_waiting[:] = ~mask.any(1, keepdims=True)
        if is_sequence or block.may_wait:
            mask[:, first_options] |= ~mask.any(1, keepdims=True)
        has_option = np.logical_or.reduceat(mask, first_options, axis=1)
        problem = "forbids every action, but the agent must act. Allow one action, such as doing nothing"
        self._require(has_option, "The action mask", problem)
        return mask

    def speak(self, round_number: int, state: Any) -> dict[Hashable, tuple[np.ndarray, np.ndarray]]:
        """Each agent's message and query in this round, as ``[envs, message size]``. Earlier rounds must be heard."""
        self._run_networks(state)
        messages, queries = (
            self._of_round(self._outputs[name], round_number).copy() for name in ("messages", "queries")
        )
        self._require(np.isfinite(messages + queries), "The actor", _NOT_FINITE_OUTPUTS)
        return dict(zip(self._agents, zip(messages, queries, strict=True), strict=True))

    def hear(self, round_number: int, agent: Hashable, heard: np.ndarray) -> None:
        self._of_round(self._inputs["heard"], round_number)[self._places[agent]] = heard

    def run(self, state: Any) -> None:
        """Compute the actors' outputs. With LSTMs, their agents' entries of ``state`` are replaced."""
        self._run_networks(state)
        self._require(np.isfinite(self._outputs["outputs"]), "The actor", _NOT_FINITE_OUTPUTS)
        if self.block.state_size:
            next_state = np.where(self._is_waiting, self._inputs["state"], self._outputs["next_state"])
            state.update(
                zip(self._agents, next_state.reshape(len(self._agents), -1, self.block.state_size), strict=True)
            )

    def _run_networks(self, state: Any) -> None:
        """Run each network once, for all of its agents."""
        if self.block.state_size:
            states = self._inputs["state"].reshape(len(self._agents), -1, self.block.state_size)
            for place, agent in enumerate(self._agents):
                states[place] = state.get(agent, 0)
            self._require(np.isfinite(states), "The state", "holds NaN or infinity. Pass what the last call returned")
        for session, binding in self._bindings:
            session.run_with_iobinding(binding)

    def _of_round(self, rows: np.ndarray, round_number: int) -> np.ndarray:
        """An ``[agents, envs, message size]`` view."""
        return rows.reshape(len(self._agents), -1, self.block.n_rounds, self.block.message_size)[:, :, round_number]

    def choose(self, mask: np.ndarray | None, rng: np.random.Generator | None) -> Iterable[tuple[Hashable, Any]]:
        """Each agent with its action, as its env takes it and in fresh arrays.

        :param rng: None takes the likeliest actions.
        """
        block = self.block
        if block.picks_entities:
            mask = block.without_hidden(self._outputs["visible"], mask)
        by_leaf = []
        for leaf, rows in block.choose(self._outputs["outputs"], mask, rng):
            actions = self._by_agent(rows)
            if actions.ndim > 1 or leaf.kind == "Box":
                by_leaf.append([actions[place, ...] for place in range(len(actions))])
            else:
                by_leaf.append(actions.tolist())  # A lone choice is a Python int.
        if not block.action_space.is_nested:
            return zip(self._agents, by_leaf[0], strict=True)
        nested = [block.action_space.nest(iter(parts)) for parts in zip(*by_leaf, strict=True)]
        return zip(self._agents, nested, strict=True)

    def _by_agent(self, rows: np.ndarray) -> np.ndarray:
        """A view with an axis for the agents, and one for the envs if the call is batched."""
        return rows.reshape(len(self._agents), *self.batch, *rows.shape[1:]) if self.batch else rows

    def _require(self, flags: np.ndarray, subject: str, problem: str) -> None:
        """Name the first agent whose rows of ``flags`` are not all set."""
        if np.count_nonzero(flags) != flags.size:  # Several times as fast as ``all`` on small arrays.
            agent = self._agents[flags.reshape(len(self._agents), -1).all(1).argmin()]
            raise ValueError(f"{subject} of agent {agent!r} {problem}.")


class _Block:
    """What agents with equal spaces and heads have in common: the way to their networks, and from there to actions."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.observation_space = _Space(entry["observation_space"])
        self.action_space = _Space(entry["action_space"])
        #: The observation's Sequence and Graph spaces.
        self.sets = [_Set(own, self.observation_space) for own in entry.get("sets", ())]
        #: The width of an agent's LSTM state, or 0.
        self.state_size: int = entry["state_size"]
        #: Whether the options of a choice are entities, which an observation may hide.
        self.picks_entities: bool = entry["picks_entities"]
        messages = entry["messages"] or {}
        self.n_rounds: int = messages.get("rounds", 0)
        self.message_size: int = messages.get("size", 0)
        self._reads_neighbors: bool = messages.get("reads_neighbors", False)
        #: Whether a mask that forbids everything says that its agent waits for its turn.
        self.may_wait: bool = messages.get("has_turns", False)
        #: Observation keys that are named like masks, but are only inputs.
        self._plain_keys = set(entry["plain_keys"])

        head = entry["head"]
        self._squash: bool = head["squash"]
        self._log_std_range: list[float] | None = head["log_std_range"]
        self._temperature: float | None = head["temperature"]
        self._epsilon: float = head["epsilon"]
        #: ``action = centre + reach * value``
        self._centre = np.array(head["centre"], np.float32)
        self._reach = np.array(head["reach"], np.float32)

        # The outputs are the continuous values, then each choice's logits, then any log standard deviations.
        self._n_continuous = self._centre.size
        self._logits = slice(self._n_continuous, self._n_continuous + self.action_space.n_options)
        self.n_outputs = self._logits.stop + (self._n_continuous if self._log_std_range else 0)
        counts = [int(count) for leaf in self.action_space.leaves for count in leaf.categories]
        #: Each choice's part of the logits, and of a mask.
        self.choices = [slice(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]

    # Observations.

    def batch_shape(self, agent: Hashable, observation: Any) -> Shape:
        """``()`` for one observation, ``(n,)`` for a batch."""
        leaf = self.observation_space.leaves[0]
        try:
            shape = leaf.find(self.declared_part(observation)).shape
        except ValueError as error:
            raise ValueError(f"The observation of agent {agent!r} {error}.") from None
        batch = shape[:1] if len(shape) == len(leaf.shape) + 1 else ()
        if batch == (0,):
            raise ValueError(f"The observation of agent {agent!r} is an empty batch. Leave that agent out.")
        return batch

    def declared_part(self, observation: Any) -> Any:
        """An env may return ``{"observation", "action_mask"}`` where its space only covers the first."""
        if not isinstance(observation, dict) or not observation.keys().isdisjoint(self.observation_space.parts):
            return observation
        return next((observation[key] for key in _OBSERVATION_KEYS if key in observation), observation)

    # Messages.

    def neighbors(self, agent: Hashable, observation: Any, batch: Shape) -> np.ndarray | None:
        """``[envs, flags]``: whom the agent hears, or None if it hears its whole side."""
        if not self._reads_neighbors:
            return None
        declared = self.declared_part(observation)
        beside_mask = declared.get("observation")
        is_nested = "neighbors" not in declared and isinstance(beside_mask, Mapping)
        flags = np.asarray((beside_mask if is_nested else declared).get("neighbors"))
        if flags.dtype.kind not in "biuf" or flags.ndim != len(batch) + 1 or flags.shape[:-1] != batch:
            raise ValueError(f"The observation of agent {agent!r} needs 'neighbors', with a flag for each agent.")
        return flags.reshape(math.prod(batch), -1) > 0.5

    def checked_message(self, sender: Hashable, message: Any, batch: Shape) -> np.ndarray:
        """``[envs, message size]``"""
        array = np.asarray(message)
        shape = (*batch, self.message_size)
        if array.dtype.kind not in "iuf" or array.shape != shape or not np.all(np.abs(array) <= _LARGEST_MESSAGE):
            raise ValueError(
                f"The message of agent {sender!r} is damaged: speak gives numbers from -1 to 1, in the shape {shape}. "
                "Leave it out, and it counts as lost."
            )
        return array.reshape(-1, self.message_size).astype(np.float32)

    # Action masks.

    def allowed_actions(self, observation: Any, given: Any, batch: Shape) -> np.ndarray | None:
        """What every mask allows. An observation's other names are only read where there is no ``"action_mask"``."""
        if isinstance(observation, np.ndarray) or not isinstance(observation, Mapping):
            return None if given is None else self._flags(given, batch)
        masks = [self._flags(mask, batch) for mask in (observation.get(_MASK_KEY), given) if mask is not None]
        if not masks:
            names = [name for name in observation if _mask_kind(name)]
            names += ["mask"] if observation.keys() >= _TIANSHOU_KEYS else []
            found = [
                self._named_flags(name, observation[name], batch) for name in names if name not in self._plain_keys
            ]
            masks = [flags for flags in found if flags is not None]
        return np.logical_and.reduce(masks) if masks else None

    def _named_flags(self, name: str, value: Any, batch: Shape) -> np.ndarray | None:
        """The flags that ``value`` stands for under this name, or None if it is no mask after all."""
        is_scalar = not np.iterable(value)
        if is_scalar or (batch and np.shape(value) == batch):
            return None  # A count or a setting.
        kind = _mask_kind(name)
        if kind == "forbidden":
            try:
                self._flags(value, batch)
            except ValueError:
                return None  # Such as a record of the illegal actions that were tried.
            raise ValueError(f"is given as {name!r}, in which a 1 may mean either thing. Pass it as action_masks")
        if kind != "list" or self.action_space.kind != "Discrete":
            return self._flags(value, batch)
        if not batch:
            return self.action_space.flags_or_actions(value)
        return np.array([self.action_space.flags_or_actions(row) for row in np.reshape(value, (*batch, -1))])

    def _flags(self, mask: Any, batch: Shape) -> np.ndarray:
        """A flag for each logit, from a flat mask, from one mask per choice, or from what ``space.sample`` takes."""
        n_options = self.action_space.n_options
        if isinstance(mask, np.ndarray) and mask.shape == (*batch, n_options):
            flags = mask
        else:
            try:
                flags = self.action_space.mask_numbers(mask, batch).reshape(*batch, n_options)
            except (TypeError, ValueError, KeyError):
                raise ValueError(f"must hold {n_options} flags, one for each option of each choice") from None
        allowed = flags != 0
        if np.count_nonzero(flags != allowed):
            raise ValueError("must hold only 1 for an allowed action and 0 for a forbidden one")
        return np.asarray(allowed)

    def without_hidden(self, visible: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """The mask, which also forbids picking a hidden entity unless nothing else is left."""
        mask = np.ones_like(visible) if mask is None else mask
        both = visible & mask
        for options in self.choices:
            has_no_option = ~both[:, options].any(1, keepdims=True)
            both[:, options] |= mask[:, options] & has_no_option
        return both

    # Actions.

    def choose(
        self, outputs: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator | None
    ) -> Iterator[tuple["_Space", np.ndarray]]:
        """Each leaf of the action space, with its part of the rows' actions in the env's units."""
        values = self._continuous_values(outputs, rng) if self._n_continuous else outputs
        choices = self._chosen_options(outputs[:, self._logits], mask, rng) if self.choices else []
        n_values = 0
        n_choices = 0
        for leaf in self.action_space.leaves:
            if leaf.kind == "Box":
                part = values[:, n_values : n_values + leaf.size]
                part = part if len(leaf.shape) == 1 else part.reshape(-1, *leaf.shape)
                part = part if leaf.dtype.kind == "f" else np.rint(part)
                part = np.minimum(np.maximum(part, leaf.low), leaf.high)
                n_values += leaf.size
            else:
                own = choices[n_choices : n_choices + leaf.size]
                part = (np.array(own).T.reshape(-1, *leaf.shape) if leaf.shape else own[0]) + leaf.low
                n_choices += leaf.size
            yield leaf, part.astype(leaf.dtype, copy=False)

    def _continuous_values(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        values = outputs[:, : self._n_continuous]
        if rng is not None and self._log_std_range:
            log_stds = np.clip(outputs[:, self._logits.stop :], self._log_std_range[0], self._log_std_range[1])
            values = values + np.exp(log_stds) * rng.standard_normal(values.shape, np.float32)
        if self._squash:
            values = np.tanh(values)
        return self._centre + self._reach * values

    def _chosen_options(
        self, logits: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator | None
    ) -> list[np.ndarray]:
        """For each choice, the rows' zero-based options."""
        scores = logits
        if rng is not None and self._temperature:
            # With Gumbel noise, the largest score is a sample of the softmax.
            scores = logits / self._temperature + rng.gumbel(size=logits.shape)
        elif rng is not None:
            # Epsilon-greedy: random numbers stand in for the values, so any allowed action may be best.
            explores = rng.random((len(logits), 1)) < self._epsilon
            scores = np.where(explores, rng.random(logits.shape), logits)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        return [scores[:, options].argmax(1) for options in self.choices]


# Messages.


class _FlagPlaces:
    """Which flag of ``"neighbors"`` stands for which agent."""

    def __init__(self, possible_agents: list[Hashable]) -> None:
        self._known = {agent: place for place, agent in enumerate(possible_agents)}
        numbers = [_number_of(agent) for agent in possible_agents]
        counts_up = len(set(map(_role_of, possible_agents))) == 1 and np.all(np.diff(numbers) == 1) and numbers[0] >= 0
        #: If the ids count upwards, the first one's number. Only then is the order of another fleet's flags known.
        self._first_number = numbers[0] if counts_up else None

    def of(self, agents: Sequence[Hashable], n_flags: int) -> list[int]:
        if self._first_number is not None:
            places = [_number_of(agent) - self._first_number for agent in agents]
        else:
            places = [self._known.get(agent, -1) if n_flags == len(self._known) else -1 for agent in agents]
        for agent, place in zip(agents, places, strict=True):
            if not 0 <= place < n_flags:
                raise ValueError(
                    f"It is unclear which of the {n_flags} flags of 'neighbors' stands for agent {agent!r}. Fit the "
                    "model to this env with load(path, env), and export that."
                )
        return places


class _Inbox:
    """One round's ``[envs, message size]`` messages of one side, by sender."""

    def __init__(self, messages: Mapping[Hashable, np.ndarray], flag_places: _FlagPlaces) -> None:
        self._numbers = {sender: number for number, sender in enumerate(messages)}
        self._messages = np.array(list(messages.values()), np.float32)
        self._places = lru_cache(lambda n_flags: np.array(flag_places.of(list(messages), n_flags)))

    def heard_by(self, agent: Hashable, query: np.ndarray, neighbors: np.ndarray | None) -> np.ndarray:
        """The messages' mean under the agent's attention. To listen to nobody is one more option, with a score of 0."""
        if not self._numbers:
            return np.zeros_like(query)
        scores = (self._messages * query).sum(2) / math.sqrt(query.shape[1])
        if neighbors is not None:
            scores[~neighbors[:, self._places(neighbors.shape[1])].T] = -np.inf
        if agent in self._numbers:
            scores[self._numbers[agent]] = -np.inf
        largest = scores.max(0, initial=0.0)
        weights = np.exp(scores - largest)
        weights /= weights.sum(0) + np.exp(-largest)
        return np.asarray((weights[..., None] * self._messages).sum(0))


# Spaces.


class _Space:
    """A Gymnasium space, from its description. One that is no Dict or Tuple is a leaf.

    :param path: its keys within the whole space.
    """

    def __init__(self, entry: Mapping[str, Any], path: tuple[Hashable, ...] = ()) -> None:
        self.kind: str = entry["type"]
        self.path = path
        self.is_nested = self.kind in ("Dict", "Tuple")
        self.parts: dict[Hashable, _Space] = {}
        for key, part in entry["parts"] if self.is_nested else ():
            self.parts[_hashable(key)] = _Space(part, (*path, _hashable(key)))
        self.leaves: list[_Space] = [leaf for part in self.parts.values() for leaf in part.leaves]
        if not self.is_nested:
            self.leaves = [self]
            self._read_leaf(entry)
        #: The number of options of all choices together, and so of logits, and of flags in a mask.
        self.n_options: int = sum(int(leaf.categories.sum()) for leaf in self.leaves)

    def _read_leaf(self, entry: Mapping[str, Any]) -> None:
        self.shape: Shape = tuple(entry["shape"])
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(entry["dtype"])
        #: The least and the largest value: one for all entries, or one for each.
        self.low = np.array(entry["low"], self.dtype)
        self.high = np.array(entry["high"], self.dtype)
        #: The number of options of each entry. A Box has none.
        self.categories = np.zeros(0, int)
        if self.kind != "Box":
            self.categories = np.broadcast_to(self.high.astype(int) - self.low + 1, self.shape).ravel()
        #: What a network takes it as: uint8 for an image, int64 for choices, and float32 for all else.
        self.input_dtype = np.dtype(entry["input_dtype"])
        self.input_name = "/".join(map(str, ("observation", *self.path)))
        self.takes_floats = self.input_dtype.kind == "f"
        self._at = " at " + "".join(f"[{key!r}]" for key in self.path) if self.path else ""

    def find(self, value: Any) -> np.ndarray:
        """This leaf's part of a value of the whole space, in whatever shape it has."""
        value = _entry_at(value, self.path)
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"holds {type(value).__name__}{self._at} where its space declares numbers")
        return array

    def take(self, value: Any, batch: Shape) -> np.ndarray:
        """The same, with the shape ``batch + shape``. As in training, a Box's numbers may lie outside its bounds."""
        array = self.find(value)
        shape = batch + self.shape
        if array.shape != shape:
            # A lone number may come with or without an axis of its own.
            if not (array.size == 1 == math.prod(shape) or (self.size == 1 and array.shape in (batch, (*batch, 1)))):
                in_batch = f", for a batch of {batch[0]}" if batch else ""
                raise ValueError(f"has shape {array.shape}{self._at} where its space declares {self.shape}{in_batch}")
            array = array.reshape(shape)
        if self.takes_floats or array.dtype == self.input_dtype == np.uint8:
            return array
        if not np.all((array >= self.low) & (array <= self.high) & (array == np.floor(array))):
            raise ValueError(
                f"holds a value{self._at} that is no whole number from {self.low.tolist()} to {self.high.tolist()}"
            )
        return array

    def nest(self, values: Iterator[Any]) -> Any:
        """Put one value per leaf back into the structure of the space."""
        if not self.is_nested:
            return next(values)
        parts = {key: part.nest(values) for key, part in self.parts.items()}
        return parts if self.kind == "Dict" else tuple(parts.values())

    def mask_numbers(self, mask: Any, batch: Shape) -> np.ndarray:
        """A mask's numbers, joined along the last axis. In a Dict or a Tuple, None allows everything."""
        if self.kind == "Tuple" and _holds_parts(mask, batch) and not any(map(np.isscalar, mask)):
            mask = dict(enumerate(mask)) if len(mask) == len(self.parts) else mask
        if self.is_nested and isinstance(mask, Mapping):
            if not mask.keys() <= self.parts.keys():
                raise KeyError(mask)
            return np.concatenate([part.mask_numbers(mask.get(key), batch) for key, part in self.parts.items()], -1)
        if mask is None or self.kind == "Box":
            return np.ones((*batch, self.n_options), np.float32)
        numbers = _joined(mask, batch)
        if self.kind == "MultiBinary" and numbers.shape[-1] == self.size and np.isin(numbers, (0, 1, 2)).all():
            # Gymnasium's form has a number for each bit: 0 or 1 fixes it, and 2 leaves it free. Only a 2 shows that.
            if not np.any(numbers == 2):
                raise ValueError("is ambiguous")
            return np.stack([numbers != 1, numbers != 0], axis=-1).reshape(*batch, -1).astype(np.float32)
        return numbers

    def flags_or_actions(self, value: Any) -> np.ndarray:
        """A Discrete's flags, from flags or from the allowed actions, which may be padded with -1."""
        entries = list(value)
        array = np.asarray(entries) if all(map(np.isscalar, entries)) else np.asarray(None)
        neither = "holds neither flags nor allowed actions. Pass flags as action_masks"
        if array.dtype.kind not in "biuf":
            raise ValueError(neither)
        actions = self.low + np.arange(self.n_options)
        as_actions = np.isin(actions, array)
        are_actions = as_actions.sum() == np.sum((array != -1) | np.isin(array, actions))
        has_order = not isinstance(value, Mapping | Set | range)
        are_flags = has_order and len(array) == self.n_options and np.isin(array, (0, 1)).all()
        if are_flags and are_actions and array.any():
            # Only with two actions: [0, 1] allows the second as flags, and both as actions.
            if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
                raise ValueError(f"holds {array.tolist()}, which could be flags or actions. Pass flags as action_masks")
            return array != 0
        if are_actions and array.dtype.kind != "b":
            return as_actions
        if are_flags:
            return array != 0
        raise ValueError(neither)


class _Set:
    """A Sequence or a Graph, which pads its values to the size that the team was exported with.

    :param whole: the space of padded observations. It has ``"padded"`` and ``"exists"`` for each set of rows.
    """

    def __init__(self, entry: Mapping[str, Any], whole: _Space) -> None:
        self.space = reduce(lambda space, key: space.parts[key], entry["path"], whole)
        self._is_graph = entry["type"] == "Graph"
        self._is_stacked: bool = entry["stack"]

    def pad_within(self, value: Any, path: Sequence[Any]) -> Any:
        """A copy of ``value`` in which this set, at ``path``, is padded. A list or a plain tuple of sets is a batch."""
        if path:
            padded = self.pad_within(_entry_at(value, path[:1]), path[1:])
            return dict(value if isinstance(value, Mapping) else enumerate(value)) | {path[0]: padded}
        if type(value) in (list, tuple) and value and (self._is_graph or not self._is_one_sequence(value)):
            batch = zip(*map(self._arrays, value), strict=True)
            return self.space.nest(np.stack(arrays) for arrays in batch)
        return self.space.nest(iter(self._arrays(value)))

    def _is_one_sequence(self, value: Sequence[Any]) -> bool:
        items = self.space.parts["padded"]
        has_scalar_items = not items.parts and len(items.leaves[0].shape) == 1
        if has_scalar_items and isinstance(value, list) and isinstance(value[0], tuple):
            return False
        # One item tells, however long the sequence is. A stacked one may be a tuple of its items' parts.
        start = value if self._is_stacked and isinstance(value, tuple) else value[:1]
        try:
            self._rows(self.space, start, "max_length", self._is_stacked)
        except ValueError:
            return False
        return True

    def _arrays(self, value: Any) -> list[np.ndarray]:
        """One for each leaf of the padded space."""
        if not self._is_graph:
            return self._rows(self.space, value, "max_length", self._is_stacked)
        if not (isinstance(value, tuple) and len(value) == 3):
            raise ValueError(f"holds {type(value).__name__} where its space declares a GraphInstance")
        nodes = self._rows(self.space.parts["nodes"], value[0], "max_nodes")
        links = np.asarray([] if value[2] is None else value[2])
        if links.size and (links.shape[1:] != (2,) or not np.isin(links, np.arange(nodes[-1].sum())).all()):
            raise ValueError(f"has edge_links that are not pairs of indices of its {nodes[-1].sum()} nodes")
        if len(self.space.parts["edges"].leaves) == 1 and value[1] is not None and len(value[1]):
            raise ValueError("has edge features, but its edge_space is None")
        edges = self._rows(
            self.space.parts["edges"], () if value[1] is None else value[1], "max_edges", count=len(links)
        )
        filler = np.zeros((len(edges[-1]) - len(links), 2))
        return [*nodes, *edges, np.concatenate([links.reshape(-1, 2), filler])]

    @staticmethod
    def _rows(
        space: _Space, items: Any, setting: str, is_stacked: bool = True, count: int | None = None
    ) -> list[np.ndarray]:
        """The padded features, and last the flags of the rows that exist."""
        *features, exists = space.leaves
        is_empty = isinstance(items, tuple | list) and not items
        arrays = []
        for leaf in features:
            path = leaf.path[len(space.path) + 1 :]
            if is_empty:
                rows = np.zeros(0)
            elif is_stacked or isinstance(items, Mapping) or not path:
                rows = np.asarray(_entry_at(items, path))
            else:
                rows = np.asarray([_entry_at(item, path) for item in items])
            count = len(np.atleast_1d(rows)) if count is None else count
            shape = (count, *leaf.shape[1:])
            if rows.shape != shape and not (rows.size == math.prod(shape) <= count and rows.ndim in (1, 2)):
                raise ValueError(f"has rows of shape {rows.shape} in a Sequence or a Graph, which needs {shape}")
            filler = np.broadcast_to(np.clip(0, leaf.low, leaf.high), leaf.shape)
            arrays.append(np.concatenate([rows.reshape(shape), filler[count:]]))
        if count is None or count > exists.size:
            raise ValueError(
                f"has {count} rows in a Sequence or a Graph, and the team was exported with {setting}={exists.size}. "
                f"Load the model with an env whose metadata has a larger {setting}, and export it again"
            )
        return [*arrays, np.arange(exists.size) < count]


def _holds_parts(mask: Any, batch: Shape) -> bool:
    """In a batch, a list holds the envs' masks, and not the parts of one."""
    return isinstance(mask, tuple) or (isinstance(mask, list) and not batch)


def _joined(mask: Any, batch: Shape) -> np.ndarray:
    if _holds_parts(mask, batch) and not all(map(np.isscalar, mask)):
        return np.concatenate([_joined(part, batch) for part in mask], axis=-1)
    return np.asarray(mask, np.float32).reshape(*batch, -1)


def _entry_at(value: Any, path: Sequence[Hashable]) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        where = "".join(f"[{key!r}]" for key in path)
        raise ValueError(f"has no entry at {where}, which its space declares") from None
    return value


@lru_cache(maxsize=1024)
def _mask_kind(name: Hashable) -> str | None:
    """What an observation's key of this name holds, or None if it is no mask."""
    kinds = (kind for kind, pattern in _MASK_NAMES.items() if re.fullmatch(pattern, str(name), re.IGNORECASE))
    return next(kinds, None)


# Agents.


def _numbered(n_agents: int) -> list[Hashable]:
    return [f"agent_{index}" for index in range(n_agents)]


def _role_of(agent: Hashable) -> str:
    """The id without its trailing number: ``charger_59`` is a ``charger``."""
    if isinstance(agent, tuple) and agent and isinstance(agent[-1], int):
        return str(agent[:-1])
    return re.sub(r"[_\-\s]?\d+$", "", str(agent))


def _number_of(agent: Hashable) -> int:
    """The id's trailing number, or -1 if it has none."""
    match = re.search(r"\d+$", str(agent))
    return int(match[0]) if match else -1


def _hashable(value: Any) -> Hashable:
    """JSON holds a tuple as a list."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _start_flags(episode_start: Any, n_envs: int) -> np.ndarray:
    flags = np.reshape(episode_start, (-1, 1)) != 0
    if len(flags) not in (1, n_envs):
        raise ValueError(f"episode_start has {len(flags)} flags, for {n_envs} envs. Pass one for each.")
    return np.asarray(flags)


def _listing(names: Iterable[Hashable]) -> str:
    quoted = [repr(name) for name in names]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
