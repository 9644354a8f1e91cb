from circlepass import Term, Value, const, require, rule


@rule(lambda x, divisor: x / const(divisor))
def divide_by_multiplying(x: Value, divisor: Value) -> Term:
    """Replace a division by a constant with a multiplication."""
    require(x.type.dtype == "FLOAT32", "it is not a float division")
    require(divisor.array is not None and divisor.array.all(), "the divisor is packed, or holds 0")
    return x * (1 / divisor.array)
