"""The spec that an entity policy builds from the spaces, when it is given none.

Checkpoints hold its weights by position, so a change here needs a new format version.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from sb3_marl.networks.entities.nodes import EDGES_SUFFIX, Input, action_parts
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.sets.sizes import picked_set

Spec = list[dict[str, Any]]


def default_spec(
    inputs: Mapping[str, Input],
    action: ActionLayout | None,
    width: int,
    lstm_size: int | None,
    graph_layers: int,
    pick_by_longest_name: bool,
) -> Spec:
    """Each entity is embedded with the agent's own features. All attend to each other, and are pooled.

    A Graph's nodes pass messages along its edges instead, and are pooled on their own.
    """
    spec: Spec = []
    own: list[str] = []
    sets: list[str] = []
    graphs: list[str] = []
    for name, entry in inputs.items():
        if entry.node.ends is not None:
            graphs.append(name.removesuffix(EDGES_SUFFIX))
        elif name.startswith("lidar") and entry.exists is None:
            spec.append({"type": "circ_conv1d", "name": name, "input": name, "output": name, "filters": 4})
            spec.append({"type": "flatten_outer", "input": name, "output": name})
            own.append(name)
        elif entry.node.n_entities is None:
            own.append(name)
        else:
            sets.append(name)
    # The brackets keep our nodes apart from the user's.
    joined = ["(own)"] if own else []
    embedded = ["(own embedded)"] if own else []
    if own:
        spec.append({"type": "concat", "input": own, "output": "(own)"})
        spec.append(
            {"type": "dense", "name": "embed_own", "input": "(own)", "output": "(own embedded)", "units": width}
        )
    for name in sets:
        node = f"({name} embedded)"
        spec.append({"type": "concat", "input": [*joined, name], "output": node})
        spec.append({"type": "dense", "name": f"embed_{name}", "input": node, "output": node, "units": width})
    attending = [f"({name} embedded)" for name in sets if name not in graphs]
    pooled = ["main"] if attending else []
    if attending:
        spec.append({"type": "entity_concat", "input": embedded + attending})
        heads = 1 if width % 2 else 2
        spec.append({"type": "residual_sa_block", "name": "attention", "heads": heads, "layer_norm": False})
        spec.append({"type": "entity_pooling"})
    for name in graphs:
        node = f"({name} embedded)"
        for depth in range(graph_layers):
            wiring = {"input": [node, name + EDGES_SUFFIX], "output": node}
            spec.append({"type": "message_passing", "name": f"pass_{name}_{depth}", **wiring})
        # The mean tells of the whole graph. The maximum keeps a single node, such as the agent's own, at any size.
        for pool in ("mean", "max"):
            pooled.append(f"({name} {pool})")
            spec.append({"type": "entity_pooling", "input": node, "output": pooled[-1], "pool": pool})
    spec.append({"type": "concat", "input": embedded + pooled})
    spec.append({"type": "dense", "name": "trunk", "units": 2 * width})
    if lstm_size:
        spec.append({"type": "lstm", "name": "lstm", "units": lstm_size})
    for name in sets:
        for part in _picks_from(name, inputs[name], action, sets if pick_by_longest_name else [name]):
            node = f"({part} weighed)"
            spec.append({"type": "concat", "input": [f"({name} embedded)", "main"], "output": node})
            spec.append({"type": "dense", "name": f"weigh_{part}", "input": node, "output": node, "units": width})
            spec.append({"type": "dense", "name": part, "input": node, "output": part, "units": 1})
    return spec


def _picks_from(name: str, entities: Input, action: ActionLayout | None, set_names: Sequence[str]) -> list[str]:
    """The parts of the action that are named after this set, and have an option for each entity, or one more."""
    count = entities.node.n_entities or 0
    is_box = entities.exists is None
    picks = []
    for part, (leaf, _) in (action_parts(action) if action else {}).items():
        fits = leaf.categories.tolist() in ([count], [count + 1]) if is_box else isinstance(leaf.space, spaces.Discrete)
        if fits and picked_set(part, set_names) == name:
            picks.append(part)
    return picks
