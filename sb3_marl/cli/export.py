"""``sb3-marl export``"""

import argparse
from pathlib import Path
from typing import Any

from sb3_marl.cli.models import add_model_flags, find_model
from sb3_marl.experiments.folders import folder_name
from sb3_marl.export import export_onnx, export_team
from sb3_marl.utils.validation import listing


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, plays=False)
    parser.set_defaults(device="cpu")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--team", action="store_true", help="write all agents as a folder, for sb3_marl.runtime")
    what.add_argument("--agent", help="write one ONNX file, for the agent with this id; a team of one needs none")
    parser.add_argument(
        "--action-mask",
        action=argparse.BooleanOptionalAction,
        help="add an input for a mask from the env's info (default: if the agent was trained with such masks)",
    )
    parser.add_argument("-o", "--output", metavar="PATH", help="default: team, or the agent's id with .onnx")


def main(args: argparse.Namespace) -> int:
    if args.team and args.action_mask is not None:
        raise ValueError("An exported team takes masks whenever it is given them. Leave the flag for masks out.")
    model = find_model(args).load()
    path = export_team(model, args.output or "team") if args.team else _export_agent(model, args)
    print(f"Wrote {path}")
    return 0


def _export_agent(model: Any, args: argparse.Namespace) -> Path:
    # An id may be a number or a tuple, which the flag can only give as text. A model of SB3 has no agents.
    agents_by_text = {str(agent): agent for agent in getattr(model, "agents", ())}
    if args.agent is None and len(agents_by_text) > 1:
        raise ValueError(f"Add --team to export all agents, or --agent with one of {listing(agents_by_text)}.")
    agent = agents_by_text.get(args.agent, args.agent)
    return export_onnx(model, args.output or folder_name(args.agent or "actor"), agent, action_mask=args.action_mask)
