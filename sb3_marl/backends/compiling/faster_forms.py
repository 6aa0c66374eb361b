"""Operators that the graph writes in another form, which gives the same within rounding and takes less time."""

from collections.abc import Sequence

import torch as th
from torch._inductor.inductor_prims import force_stride_order

# tanh(x) = x P(x²) / Q(x²), fitted for the least relative error up to where float32's tanh is 1. The error is 4e-7.
_TANH_SATURATES = 9.0
_TANH_P = (1.34198249e-08, 2.06612647e-05, 0.0034989962, 0.133839804, 1.0)
_TANH_Q = (7.80473059e-07, 0.000329103858, 0.0258902068, 0.467173019, 1.0)
_FEW_TERMS = 8


def tanh(inputs: th.Tensor) -> th.Tensor:
    """On a CPU, torch's own tanh takes about as long as the matmul before it."""
    if not (inputs.is_cpu and inputs.dtype == th.float32):
        return NotImplemented
    clamped = inputs.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    squares = clamped * clamped
    return clamped * _polynomial(_TANH_P, squares) / _polynomial(_TANH_Q, squares)


def _polynomial(coefficients: Sequence[float], inputs: th.Tensor) -> th.Tensor:
    """Horner's rule. The coefficients start with that of the highest power."""
    total = coefficients[0] * inputs + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * inputs + coefficient
    return total


def bmm(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    if not left.is_cpu:
        return NotImplemented
    _, n_rows, n_terms = left.shape
    n_columns = right.shape[2]
    if 0 < n_terms <= _FEW_TERMS:
        return _sum_of_outer_products(left, right)
    if right.stride(0) == 0:  # All networks have one input, so one large matmul serves them.
        return (left.flatten(0, 1) @ right[0]).unflatten(0, left.shape[:2])
    # A weight's gradient has both sides stored along the sum. MKL takes half the time with the right one transposed.
    is_along_the_sum = left.stride(2) == right.stride(1) == 1 and right.stride(2) > 1
    if is_along_the_sum and min(n_rows, n_columns) > _FEW_TERMS:
        return th.bmm(left, force_stride_order(right, (n_terms * n_columns, n_columns, 1)))
    return NotImplemented


def _sum_of_outer_products(left: th.Tensor, right: th.Tensor) -> th.Tensor:
    """With few terms in each sum, plain arithmetic joins the kernel that follows, and its result is never stored."""
    n_terms = left.shape[2]
    products = [left[:, :, term, None] * right[:, None, term] for term in range(n_terms)]
    return sum(products[1:], products[0])


def baddbmm(bias: th.Tensor, left: th.Tensor, right: th.Tensor, beta: float = 1, alpha: float = 1) -> th.Tensor:
    """The bias joins the activation's kernel. BLAS would first write it out for the whole batch."""
    if not (left.is_cpu and beta == alpha == 1):
        return NotImplemented
    return th.bmm(left, right) + bias


def addmm(bias: th.Tensor, left: th.Tensor, right: th.Tensor, beta: float = 1, alpha: float = 1) -> th.Tensor:
    return baddbmm(bias, left[None], right[None])[0] if left.is_cpu and beta == alpha == 1 else NotImplemented


FASTER_FORMS = {getattr(th.ops.aten, form.__name__).default: form for form in (tanh, bmm, baddbmm, addmm)}
