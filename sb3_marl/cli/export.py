"""``sb3-marl export``"""

import argparse

from sb3_marl.cli.models import add_model_flags, find_model
from sb3_marl.experiments.folders import folder_name
from sb3_marl.export import export_onnx


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, plays=False)
    parser.set_defaults(device="cpu")
    parser.add_argument("--agent", help="its id; a team of one needs none")
    parser.add_argument(
        "--action-mask",
        action=argparse.BooleanOptionalAction,
        help="add an input for a mask from the env's info (default: if the agent was trained with such masks)",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: the agent's id, with .onnx")


def main(args: argparse.Namespace) -> int:
    model = find_model(args).load()
    # An id may be a number or a tuple, which the flag can only give as text. A model of SB3 has no agents.
    agents_by_text = {str(agent): agent for agent in getattr(model, "agents", ())}
    agent = agents_by_text.get(args.agent, args.agent)
    path = export_onnx(model, args.output or folder_name(args.agent or "actor"), agent, action_mask=args.action_mask)
    print(f"Wrote {path}")
    return 0
