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
    discriminators = dict(state["judge"])
    if settings["discriminators"] == "ensemble":
        discriminators["neutral_logits"] = np.array(_FORMER_NEUTRAL_LOGIT, np.float32)
    return {"terminations": np.zeros(()), **state, "settings": settings, "judge": discriminators}
