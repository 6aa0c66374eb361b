"""Operators that the graph writes in another form, which gives the same within rounding and takes less time."""

from collections.abc import Sequence

import torch as th

# tanh(x) = x P(x²) / Q(x²), fitted for the least relative error up to where float32's tanh is 1. The error is 4e-7.
_TANH_SATURATES = 9.0
_TANH_P = (1.34198249e-08, 2.06612647e-05, 0.0034989962, 0.133839804, 1.0)
_TANH_Q = (7.80473059e-07, 0.000329103858, 0.0258902068, 0.467173019, 1.0)


def tanh(inputs: th.Tensor) -> th.Tensor:
    """On a CPU, torch's own tanh takes about as long as the matmul before it."""
    if not (inputs.is_cpu and inputs.dtype == th.float32):
        return NotImplemented  # type: ignore[no-any-return]
    clamped = inputs.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    squares = clamped * clamped
    return clamped * _polynomial(_TANH_P, squares) / _polynomial(_TANH_Q, squares)


def _polynomial(coefficients: Sequence[float], inputs: th.Tensor) -> th.Tensor:
    """Horner's rule. The coefficients start with that of the highest power."""
    total = coefficients[0] * inputs + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * inputs + coefficient
    return total


FASTER_FORMS = {th.ops.aten.tanh.default: tanh}
