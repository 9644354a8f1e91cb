from circlepass import op, rule


@rule(lambda x: op.GELU(x))
def gelu_to_relu(x):
    """Replace GELU with RELU, which is only nearly the same."""
    return op.RELU(x)
