"""Turns a circle2circle command into stages of passes, each of which runs to a fixed point."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from circlepass.compat.one import flags
from circlepass.compat.one.norms import circle_only
from circlepass.compat.one.profile import profiler
from circlepass.ir import Model
from circlepass.passes.fold.shapes import infer_types
from circlepass.passes.fuse.convolution import activation_separator
from circlepass.passes.simplify.dead_code import remove_dead_code
from circlepass.passes.simplify.forward import with_reshape_pairs
from circlepass.rewrite import Context, Pass, Rewrite, model_pass, narrow, require
from circlepass.surgery import extract
from circlepass.surgery.sparsify import Layout, sparsifier


@dataclass(frozen=True)
class Request:
    passes: Mapping[str, Pass]  # by flag
    nhwc_inputs: bool
    nhwc_outputs: bool
    separate_activations: bool
    profile: bool
    outputs: Sequence[str]
    sparse: tuple[str, Layout] | None
    mute: bool


def stages(request: Request) -> list[list[Pass]]:
    passes = _configured(request)

    def chosen(*groups: Iterable[str]) -> list[Pass]:
        return [passes[name] for group in groups for name in group if name in passes]

    upkeep = [infer_types, remove_dead_code] if passes else []
    planned = [
        [profiler()] if request.profile else [],
        [_output_changer(request.outputs)] if request.outputs else [],
        chosen(flags.FIRST),
        upkeep + chosen(flags.PATTERNS),
        chosen([flags.LAYOUT]),
        upkeep + chosen(flags.PATTERNS, flags.MAIN),
        chosen(flags.LATE) and upkeep + chosen(flags.PATTERNS, flags.MAIN, flags.LATE),
        chosen(flags.LAST),
        [activation_separator()] if request.separate_activations else [],
        [sparsifier(*request.sparse)] if request.sparse else [],
        [_mute_warnings] if request.mute else [],
    ]
    return [stage for stage in planned if stage]


def _configured(request: Request) -> dict[str, Pass]:
    passes = dict(request.passes)
    if layout := passes.get(flags.LAYOUT):
        sides = {"input_shape": request.nhwc_inputs, "output_shape": request.nhwc_outputs}
        passes[flags.LAYOUT] = layout.configured(**sides)
    if norm := passes.get("fuse_rmsnorm"):  # the general pass has the same name
        passes["fuse_rmsnorm"] = circle_only(norm.name, norm.doc, norm)
    if removal := passes.get("remove_unnecessary_reshape"):
        passes[removal.name] = with_reshape_pairs(removal)
    if request.separate_activations and (fusion := passes.get("fuse_activation_function")):
        passes[fusion.name] = narrow(fusion.name, fusion.doc, fusion, guard=_spares_transpose_conv)
    return passes


def _spares_transpose_conv(rewrite: Rewrite) -> None:
    is_spared = all(node.op != "TRANSPOSE_CONV" for node in rewrite.added)
    require(is_spared, "TRANSPOSE_CONV takes it only with --exp_disable_sep_transposeconv_actfunc")


def _output_changer(names: Sequence[str]) -> Pass:
    @model_pass(is_surgery=True)
    def change_outputs(model: Model, ctx: Context) -> None:
        extract.change_outputs(ctx, names)

    return change_outputs


@model_pass()
def _mute_warnings(model: Model, ctx: Context) -> None:
    ctx.warnings.clear()
