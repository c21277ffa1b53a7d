"""Bounds on numbers, in terms that llguidance enforces exactly."""

import math
from decimal import Decimal
from typing import Any, TypeGuard

from sightserve.engines.schemas.flat import Keywords, Part, SchemaError
from sightserve.engines.schemas.keywords import types_of

EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles
LARGEST_BOUND = 9e18  # and their whole parts in 64 bits
DOUBLE_DIGITS = 15
NEXT_TO_ZERO = 1e-30


def check_constants(part: Part) -> None:
    for keyword in ("const", "enum"):
        if _has_inexact_integer(part.keywords.get(keyword)):
            raise SchemaError(keyword, part.place, "has an integer of more than 53 bits.")


def take_bounds(part: Part) -> Keywords:
    """Removes the part's bounds, and returns what to enforce instead."""
    low = _take_bound(part, "minimum", "exclusiveMinimum", 1)
    high = _take_bound(part, "maximum", "exclusiveMaximum", -1)
    bounds, kinds = _between(low, high), types_of(part.keywords)
    if not bounds or low > high or "number" not in kinds:
        return bounds
    # A number that llguidance wrongly holds unfinished would be given more digits, and so another value.
    # That befalls -0.90 in a range that reaches zero, and 99.9 in one that ends at 99.99.
    ranges = [(low, min(high, -NEXT_TO_ZERO)), (max(low, 0), high)]
    pieces = [{"type": "number", **_between(start, end)} for start, end in ranges if start <= end]
    shorter = [{"const": value} for end in (low, high) for value in _beginnings(end) if low <= value <= high]
    return {
        "anyOf": [*pieces, *shorter, *({"type": kind} for kind in kinds if kind not in ("number", "integer"))]
    }


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _take_bound(part: Part, inclusive: str, exclusive: str, inwards: int) -> float:
    keywords, bounds = part.keywords, [-inwards * math.inf]
    if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and inclusive in keywords:
        keywords[exclusive] = keywords.pop(inclusive)  # as draft 4 writes it
    for keyword in (inclusive, exclusive):
        if not _is_number(bound := keywords.get(keyword)):
            continue
        if bound * inwards > LARGEST_BOUND:
            raise SchemaError(keyword, part.place, f"is beyond {LARGEST_BOUND:g}.")
        if abs(bound) >= EXACT_INTEGERS:
            bound = math.nextafter(max(-LARGEST_BOUND, min(bound, LARGEST_BOUND)), inwards * math.inf)
        elif keyword == exclusive:
            bound = _just_inside(bound, inwards, keywords.get("multipleOf"))
        bounds.append(bound)
        del keywords[keyword]
    return max(bounds, key=lambda bound: bound * inwards)


def _just_inside(bound: float, inwards: int, step: Any) -> float:
    """Without a gap, a reader would round 0.99999999999999999 to the very bound that it must not reach."""
    written = Decimal(repr(bound))
    if _is_number(step) and NEXT_TO_ZERO < step < LARGEST_BOUND and abs(bound) < step * 10**DOUBLE_DIGITS:
        unit = inwards * Decimal(repr(step))
        return float((math.floor(written / unit) + 1) * unit)
    if abs(bound) < NEXT_TO_ZERO:
        return inwards * NEXT_TO_ZERO
    return float(written + Decimal(inwards).scaleb(min(written.adjusted() + 1 - DOUBLE_DIGITS, 0)))


def _between(low: float, high: float) -> Keywords:
    return {
        keyword: bound for keyword, bound in (("minimum", low), ("maximum", high)) if math.isfinite(bound)
    }


def _beginnings(bound: float) -> set[float]:
    whole, _, places = f"{Decimal(repr(bound)):f}".partition(".")
    return {float(f"{whole}.{places[:count]}") for count in range(1, min(len(places), DOUBLE_DIGITS))}


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT_INTEGERS
