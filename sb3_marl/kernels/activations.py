"""Activations and their slopes, in plain float32 arithmetic that LLVM can turn into vectors.

Each comparison is written so that a NaN passes through, as it does in torch.
"""

import math
from typing import Any

import numpy as np
from numpy import float32

from sb3_marl.kernels.chains import ELU, GELU, LEAKY_RELU, RELU, SILU, TANH
from sb3_marl.kernels.vectors import helper, power_of_two

_ZERO = float32(0)
_HALF = float32(0.5)
_ONE = float32(1)
#: tanh(x) = x P(x²) / Q(x²), fitted for the least relative error up to where float32's tanh is 1. The error is 4e-7.
_TANH_SATURATES = float32(9)
_TANH_P = tuple(map(float32, (1.34198249e-08, 2.06612647e-05, 0.0034989962, 0.133839804, 1.0)))
_TANH_Q = tuple(map(float32, (7.80473059e-07, 0.000329103858, 0.0258902068, 0.467173019, 1.0)))
_LOWEST_EXPONENT = float32(-87)
#: log(2) as a short number, whose multiples are exact, and the rest.
_LOG_TWO = float32(0.693359375), float32(math.log(2) - 0.693359375)
_EXP_SERIES = tuple(float32(1 / math.factorial(power)) for power in range(7, -1, -1))
#: Abramowitz and Stegun, 7.1.26: erfc(x) = t P(t) exp(-x²) within 1.5e-7, where t = 1 / (1 + 0.3275911 x).
_ERFC_SCALE = float32(0.3275911 / math.sqrt(2))
_ERFC_P = tuple(map(float32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)))
_NORMAL_PEAK = float32(1 / math.sqrt(math.tau))


@helper
def activate(kind: int, coefficient: float32, inputs: Any, outputs: Any, size: int) -> None:
    """ReLU and tanh work in place, on the outputs, since their slopes follow from those."""
    if kind == RELU:
        # Adding 0 makes LLVM store every output. It would else store only those that change, which is slow on AMD.
        for i in range(size):
            passed = outputs[i] + _ZERO
            outputs[i] = _ZERO if passed < _ZERO else passed
    elif kind == TANH:
        for i in range(size):
            outputs[i] = _tanh(outputs[i])
    elif kind == LEAKY_RELU:
        for i in range(size):
            outputs[i] = inputs[i] if inputs[i] > _ZERO else coefficient * inputs[i]
    elif kind == ELU:
        for i in range(size):
            below_zero = coefficient * (_exp_of_negative(inputs[i]) - _ONE)
            outputs[i] = below_zero if inputs[i] <= _ZERO else inputs[i]
    elif kind == SILU:
        for i in range(size):
            outputs[i] = inputs[i] * _sigmoid(inputs[i])
    elif kind == GELU:
        for i in range(size):
            outputs[i] = inputs[i] * _normal_cdf(inputs[i])


@helper
def multiply_by_slopes(kind: int, coefficient: float32, inputs: Any, outputs: Any, gradient: Any, size: int) -> None:
    """Turn the gradient of an activation's outputs into that of its inputs, in place."""
    if kind == RELU:
        for i in range(size):
            passed = gradient[i] + _ZERO
            gradient[i] = _ZERO if outputs[i] <= _ZERO else passed
    elif kind == TANH:
        for i in range(size):
            gradient[i] *= _ONE - outputs[i] * outputs[i]
    elif kind == LEAKY_RELU:
        for i in range(size):
            gradient[i] *= _ONE if inputs[i] > _ZERO else coefficient
    elif kind == ELU:
        for i in range(size):
            below_zero = outputs[i] + coefficient
            gradient[i] *= _ONE if inputs[i] > _ZERO else below_zero
    elif kind == SILU:
        for i in range(size):
            gate = _sigmoid(inputs[i])
            gradient[i] *= gate + outputs[i] * (_ONE - gate)
    elif kind == GELU:
        for i in range(size):
            x = inputs[i]
            gradient[i] *= _normal_cdf(x) + x * _NORMAL_PEAK * _exp_of_negative(-_HALF * x * x)


@helper
def _polynomial(coefficients: tuple[float32, ...], x: float32) -> float32:
    """Horner's rule. The coefficients start with that of the highest power."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@helper
def _tanh(x: float32) -> float32:
    x = _TANH_SATURATES if x > _TANH_SATURATES else x
    x = -_TANH_SATURATES if x < -_TANH_SATURATES else x
    return x * _polynomial(_TANH_P, x * x) / _polynomial(_TANH_Q, x * x)


@helper
def _exp_of_negative(x: float32) -> float32:
    """``exp(-|x|)``, as a power of two times the series for what is left. It is 0 for a NaN."""
    is_in_range = -abs(x) > _LOWEST_EXPONENT
    x = -abs(x) if is_in_range else _LOWEST_EXPONENT
    exponent = np.rint(x * float32(1 / math.log(2)))
    rest = x - exponent * _LOG_TWO[0] - exponent * _LOG_TWO[1]
    result = power_of_two(exponent) * _polynomial(_EXP_SERIES, rest)
    return result if is_in_range else _ZERO


@helper
def _sigmoid(x: float32) -> float32:
    small = _exp_of_negative(x)
    return (_ONE if x > _ZERO else small) / (_ONE + small)


@helper
def _normal_cdf(x: float32) -> float32:
    t = _ONE / (_ONE + _ERFC_SCALE * abs(x))
    tail = _HALF * t * _polynomial(_ERFC_P, t) * _exp_of_negative(_HALF * x * x)
    return _ONE - tail if x > _ZERO else tail
