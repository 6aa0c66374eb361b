"""What a ``GAILRewardWrapper`` of an earlier release saved, in a model's checkpoint or in a file of its own."""

import math
from typing import Any

import numpy as np

#: Released ensembles measured every agent's reward from this logit.
_FORMER_NEUTRAL_LOGIT = math.log(0.9 / 1.1)


def upgraded_learned_reward(state: dict[str, Any] | None) -> dict[str, Any] | None:
    """The wrapper's ``state_dict`` from a version 1 file, in the current layout. None, for no wrapper, stays None."""
    if state is None:
        return None
    # Release 0.1 had only one kind of discriminator, and did not count terminations.
    settings = {"discriminators": "whole"} | state["settings"]
    settings |= {"cloning_steps": 0, "cloning_weight": 0.0, "range_penalty": 0.0}
    discriminators = dict(state["judge"])
    if settings["discriminators"] == "ensemble":
        discriminators["neutral_logits"] = np.array(_FORMER_NEUTRAL_LOGIT, np.float32)
        discriminators["weights"] = discriminators["weights"] | _neighbouring_pairs(discriminators["weights"])
    added = {"terminations": np.zeros(()), "clone_losses": []}
    return {**added, **state, "settings": settings, "judge": discriminators}


def _neighbouring_pairs(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Released ensembles paired each feature with the next."""
    features = {}
    for name, centres in weights.items():
        if name.endswith(".centres"):
            neighbours = np.arange(centres.shape[1])[:, None] + [0, 1]
            features[name.replace(".centres", ".features")] = np.tile(neighbours, (len(centres), 1, 1))
    return features
