"""One agent's actor as an ONNX file. Internal, apart from ``export_onnx``."""

import os
from pathlib import Path

from sb3_marl.algorithms import load
from sb3_marl.export.onnx_files import FlatActor, to_onnx
from sb3_marl.export.sb3_actors import SB3ActorModule
from sb3_marl.players.lineup import SeveralModels
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_flag, listing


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

    contents = to_onnx(flat_actor)
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        path = path.with_name(f"{path.name}.onnx")
    with replacing(path) as file:
        file.write(contents)
    return path
