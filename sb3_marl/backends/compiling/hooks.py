"""Finds the hooks that a user has registered, which a graph would not call."""

from sb3_marl.backends.protocols import Learner
from sb3_marl.kernels.conditions import GLOBAL_HOOKS, HOOK_KINDS


class Hooks:
    """It keeps torch's tables of hooks, so that a check need not walk the layers."""

    def __init__(self, model: Learner) -> None:
        self._tables = [getattr(layer, f"_{kind}") for layer in model.policy.modules() for kind in HOOK_KINDS]
        self._tables += GLOBAL_HOOKS
        self._parameters = list(model.policy.parameters())
        self._updater = model.updater

    def any_is_set(self) -> bool:
        """On a layer, on an optimiser's step or on a weight's gradient."""
        optimizers = self._updater.optimizers.values()
        on_steps = any(one._optimizer_step_pre_hooks or one._optimizer_step_post_hooks for one in optimizers)
        return any(self._tables) or on_steps or any(parameter._backward_hooks for parameter in self._parameters)
