from circlepass import Limit, Target, op, rule


@rule(lambda x: op.GELU(x, approximate=False))
def gelu_on_dsp(x):
    """Call the DSP's own kernel."""
    return op.CUSTOM(x, custom_code="DspGelu").computes(op.GELU(x))


dsp = Target(
    "the DSP", limits=[Limit("GELU", lambda node: True, "it has its own kernel", "gelu_on_dsp")]
)
