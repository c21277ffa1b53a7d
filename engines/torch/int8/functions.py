"""Exponentials on vectors, to about one part in ten thousand: finer than the bf16 or int8 that they feed."""

import math

import numpy as np

from sightserve.engines.torch.int8.vectors import (
    Value,
    floor,
    kernel,
    maximum,
    minimum,
    multiply_add,
    power_of_two,
)

LOG2_E = math.log2(math.e)
# A cubic that follows 2 ** x from 0 to 1.
C0, C1, C2, C3 = np.polynomial.Chebyshev.interpolate(np.exp2, 3, [0, 1]).convert(
    kind=np.polynomial.Polynomial
)


@kernel
def exp2(x: Value) -> Value:
    """Exactly zero from -127 down."""
    x = maximum(x, -127)
    whole = floor(x)
    part = x - whole
    return multiply_add(multiply_add(multiply_add(part, C3, C2), part, C1), part, C0) * power_of_two(whole)


@kernel
def self_gated(x: Value, slope: float, cubic: float) -> Value:
    """`x * sigmoid(slope * x + cubic * x ** 3)`, which covers SiLU and the kinds of GELU."""
    exponent = x * multiply_add(x * x, -LOG2_E * cubic, -LOG2_E * slope)
    return x / (exp2(minimum(exponent, 64)) + 1)
