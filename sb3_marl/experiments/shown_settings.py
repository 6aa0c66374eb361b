"""All settings of a model, for a tracked run or a model card."""

from typing import Any

from sb3_marl.contests.checkpoints import SavableContest
from sb3_marl.experiments.methods import FLAGS, Model
from sb3_marl.utils.plain_values import plain


def shown_settings(model: Model) -> dict[str, Any]:
    """With every default written out. A contest's models are under ``sides``, by the id of their first agent."""
    if isinstance(model, SavableContest):
        sides = {
            learner.name: {"algorithm": learner.model.algorithm_name} | shown_settings(learner.model)
            for learner in model.learners
        }
        return dict(plain(model._own_settings() | {"sides": sides}))
    settings = model.saved_settings() | model.additions.arguments
    return {name: plain(value) for name, value in settings.items() if name not in FLAGS}
