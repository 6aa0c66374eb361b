"""An Adam whose step costs little more than its arithmetic."""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any

import torch as th
from torch.optim.optimizer import ParamsT

from sb3_marl.utils.declines import Declines

#: torch's optimisers import this module on first use, which takes seconds. A fork server can do so for its children.
LAZY_IMPORT_OF_OPTIMIZERS = "torch._dynamo"
_ONE = th.tensor(1.0)
_declines = Declines()


class FusedAdam(th.optim.Adam):
    """``torch.optim.Adam(fused=True)``, with the same state and results.

    With networks this small, torch's checks and regrouping at every step take several times as long as the kernel.
    So the usual step calls the kernel itself. It does so on the CPU only: other devices take torch's own path.
    """

    def __init__(self, parameters: ParamsT, **kwargs: Any) -> None:
        super().__init__(parameters, **{**kwargs, "fused": True})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        group = self.param_groups[0]
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in filterfalse(th.Tensor.is_contiguous, parameters):
            self._match_layout(parameter)
        states = [self.state.get(parameter, {}) for parameter in parameters]
        unusual = closure or len(self.param_groups) > 1 or group["amsgrad"] or group["decoupled_weight_decay"]
        if unusual or not group["params"][0].is_cpu:
            _declines.log("Adam takes torch's slower step, because it has unusual options or is not on the CPU.")
            return super().step(closure)
        if not (states and all(states)):  # torch makes a weight's state at its first step.
            return super().step()
        steps = [state["step"] for state in states]
        with th.no_grad():
            th._foreach_add_(steps, _ONE, alpha=1.0)
            th._fused_adam_(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        return None

    def _match_layout(self, parameter: th.Tensor) -> None:
        """The kernel pairs entries by their place in memory, so all must be laid out alike, as with channels_last."""
        parameter.grad = th.empty_like(parameter).copy_(parameter.grad)  # type: ignore[arg-type]
        state = self.state.get(parameter, {})
        state |= {key: th.empty_like(parameter).copy_(value) for key, value in state.items() if key != "step"}

    # This keeps torch from wrapping ``step`` in its profiler hooks.
    step.hooked = True  # type: ignore[attr-defined]
