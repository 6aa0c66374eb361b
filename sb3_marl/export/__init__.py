"""A team as a folder, or one actor as an ONNX file. Internal, apart from ``export_team`` and ``export_onnx``."""

import inspect
import json
import os
from pathlib import Path

from sb3_marl import runtime
from sb3_marl.algorithms import load
from sb3_marl.export.onnx_files import FlatActor, to_onnx
from sb3_marl.export.sb3_actors import SB3ActorModule
from sb3_marl.export.team_description import describe, find_actors
from sb3_marl.export.team_folders import README, README_TEXT, RUNTIME, check_replaceable, write_folder
from sb3_marl.players.lineup import SeveralModels
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_flag, listing


def export_team(model: MultiAgentAlgorithm | SeveralModels | str | os.PathLike, path: str | os.PathLike) -> Path:
    """Write a folder that ``sb3_marl.runtime.load`` opens, and that acts as ``predict`` does without torch.

    It holds an ONNX file for each actor, a description, and a copy of the runtime.

    :param model: a model, a league or mixed teams, or the path of a checkpoint.
    :param path: the folder. An earlier export there is replaced whole. A folder that holds anything else is refused.
    :return: the folder's path.
    """
    path = Path(path).expanduser()
    folder = path.resolve()  # Write through a symbolic link, and not over it.
    check_replaceable(folder)
    team = load(model, device="cpu") if isinstance(model, str | os.PathLike) else model
    if isinstance(team, SB3Model):
        raise ValueError("A model of SB3 is no team. Use export_onnx, or sb3-marl export without --team.")
    if not isinstance(team, MultiAgentAlgorithm | SeveralModels):
        raise ValueError(f"Cannot export a {type(team).__name__}. Pass one of our models, or a checkpoint's path.")

    actors = find_actors(team)
    files = {}
    for actor in actors:
        files[actor.file_name] = to_onnx(actor.network, actor.network.examples, actor.network.output_names)
    description = describe(team.roster, type(team).__name__, actors, files)
    files[runtime.DESCRIPTION] = json.dumps(description, indent=2, allow_nan=False).encode()
    files[RUNTIME] = inspect.getsource(runtime).encode()
    files[README] = README_TEXT.encode()
    write_folder(folder, files)
    return path


def export_onnx(
    model: MultiAgentAlgorithm | SeveralModels | SB3Model | str | os.PathLike,
    path: str | os.PathLike,
    agent: AgentID = None,
    *,
    action_mask: bool | None = None,
) -> Path:
    """Write one agent's deterministic actor: raw observations in, and actions out as the env takes them.

    :param model: a model, a league or mixed teams, or the path of a checkpoint.
    :param path: the file to write. ``.onnx`` is added if it is missing.
    :param agent: its id. A model of one agent needs none.
    :param action_mask: whether the file has an input for a mask that the env puts in ``info``. None adds it if the
        agent was trained with such masks. A mask in the observation needs none.
    :return: the file's path.
    """
    if action_mask is not None:
        check_flag("action_mask", action_mask)
    if isinstance(model, str | os.PathLike):
        model = load(model, device="cpu")
    if isinstance(model, SeveralModels):
        if agent is None:
            raise ValueError(f"Name the agent to export (--agent): one of {listing(model.roster.agents)}.")
        model, agent = model.model_for(agent)
    if isinstance(model, SB3Model):
        if action_mask or agent not in (None, SOLO_AGENT):
            raise ValueError("An SB3 model has one agent, and obeys no mask. Leave agent and action_mask out.")
        flat_actor = FlatActor(SB3ActorModule(model))
    elif isinstance(model, MultiAgentAlgorithm):
        actor = model.actor_module(agent).cpu()
        if action_mask is not None:
            actor.needs_mask = action_mask
        flat_actor = FlatActor(actor, actor.needs_mask)
    else:
        raise ValueError(f"Cannot export a {type(model).__name__}. Pass one of our models, or a checkpoint's path.")

    contents = to_onnx(flat_actor, flat_actor.examples, flat_actor.output_names)
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        path = path.with_name(f"{path.name}.onnx")
    with replacing(path) as file:
        file.write(contents)
    return path
