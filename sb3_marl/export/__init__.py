"""One agent's actor as an ONNX file. Internal, apart from ``export_onnx``.

Our own layers are written node by node, with the batch first: both of torch's exporters fail on some of them.
Only ordinary torch modules, such as a CNN, are traced.
"""

import os
from pathlib import Path
from typing import Any

from sb3_marl.algorithms import load
from sb3_marl.export.actors import write_actor
from sb3_marl.export.builder import Builder
from sb3_marl.export.sb3_actors import write_sb3_actor
from sb3_marl.spaces.roster import SOLO_AGENT, AgentID
from sb3_marl.storage.sb3.model import SB3Model
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import check_flag, listing


def export_onnx(model: Any, path: str | os.PathLike, agent: AgentID = None, *, action_mask: bool = False) -> Path:
    """Write one agent's deterministic actor: raw observations in, and actions out as the env takes them.

    :param model: a model, or the path of a checkpoint.
    :param path: the file to write. ``.onnx`` is added if it is missing.
    :param agent: its id. A team of one needs none.
    :param action_mask: add an input for a mask that the env puts in ``info``. One in the observation needs none.
    :return: the file's path.
    """
    check_flag("action_mask", action_mask)
    add, model = Builder(), load(model, device="cpu") if isinstance(model, str | os.PathLike) else model
    if isinstance(model, SB3Model):
        if action_mask or agent not in (None, SOLO_AGENT):
            raise ValueError("An SB3 model has one agent, and obeys no mask. Leave agent and action_mask out.")
        write_sb3_actor(add, model)
    elif not isinstance(model, MultiAgentAlgorithm):
        raise ValueError(f"Cannot export a {type(model).__name__}. Pass one of our models, or a checkpoint's path.")
    elif agent is None and len(model.agents) > 1:
        raise ValueError(f"Name the agent to export: one of {listing(model.agents)}.")
    else:
        write_actor(add, model.policy, model.agents[0] if agent is None else agent, action_mask)
    path = Path(path).expanduser()
    with replacing(path := path if path.suffix.lower() == ".onnx" else path.with_name(f"{path.name}.onnx")) as file:
        file.write(add.serialized())
    return path
