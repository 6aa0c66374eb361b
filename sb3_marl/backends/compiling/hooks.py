"""Finds the hooks that a user has registered, which a graph would not call."""

from torch.nn.modules import module as torch_modules

from sb3_marl.backends.protocols import Learner

_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


class Hooks:
    """It keeps torch's tables of hooks, so that a check need not walk the layers."""

    def __init__(self, model: Learner) -> None:
        self._tables = [getattr(layer, f"_{kind}") for layer in model.policy.modules() for kind in _KINDS]
        self._tables += [getattr(torch_modules, f"_global_{kind}") for kind in _KINDS]
        self._parameters = list(model.policy.parameters())
        self._updater = model.updater

    def on_layers(self) -> bool:
        return any(self._tables)

    def on_gradients_or_steps(self) -> bool:
        optimizers = self._updater.optimizers.values()
        on_steps = any(one._optimizer_step_pre_hooks or one._optimizer_step_post_hooks for one in optimizers)
        return on_steps or any(parameter._backward_hooks for parameter in self._parameters)
