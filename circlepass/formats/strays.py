"""Bytes that no table accounts for, such as NPU code or a signature: where, and who needs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from circlepass.formats.encoder import DATA_ALIGNMENT
from circlepass.formats.metadata import KNOWN_NAMES
from circlepass.formats.stored import StoredModel
from circlepass.ir import Buffer, Model, Node

Span = tuple[int, int]  # a start and an end

MAX_PADDING = 1 << 16  # a longer run of zeros is there on purpose
MAX_LEFTOVER = 32  # converters leave a few unused bytes at the flatbuffer's end


def find_strays(
    whole: Buffer, tail: Span, weights: Iterable[Span], code: list[Span]
) -> list[Buffer]:
    """The NPU code, and each gap in `tail` that is more than padding, in order.

    A gap keeps its leading zeros, which may be part of its content.
    """
    gaps = [whole.part(*gap) for gap in _gaps(tail, [*weights, *code])]
    strays = [gap for gap in gaps if len(gap) > MAX_PADDING or bytes(gap.view).strip(b"\0")]
    return sorted(strays + [whole.part(*span) for span in code], key=lambda stray: stray.offset)


def _gaps(tail: Span, taken: list[Span]) -> Iterator[Span]:
    position, last = tail
    for start, end in sorted([*taken, (last, last)]):
        if start > position:
            yield position, start
        position = max(position, end)


def npu_code(nodes: Iterable[Node], file_size: int) -> list[Span]:
    """What the operators of LiteRT's ahead-of-time compiler address."""
    custom = [node for node in nodes if node.op == "CUSTOM"]
    spans = {_bytecode(node) for node in custom if node.options.get("custom_code") == "DISPATCH_OP"}
    return [(start, end) for start, end in spans if 1 < start < end <= file_size]


def _bytecode(node: Node) -> Span:
    from flatbuffers import flexbuffers

    try:
        options = flexbuffers.GetRoot(node.options["custom_options"]).AsMap
        start, size = (options[f"bytecode_{key}"].AsInt for key in ("offset", "size"))
    except Exception:  # the library has no error type of its own for damaged input
        return 0, 0
    return start, start + size


def may_point(model: Model) -> bool:
    """Whether anything that we cannot read might hold an offset or a buffer's index."""
    return any(name not in KNOWN_NAMES for name, _ in model.metadata) or any(
        node.is_unreadable for node in model.nodes()
    )


def _span(stored: StoredModel) -> Span | None:
    """From the first stray to the last. What follows an archive takes the archive with it."""
    parts = stored.strays + [each.data for each in [stored.archive] if each and not each.is_last]
    return (parts[0].offset, max(part.offset + len(part) for part in parts)) if parts else None


def _is_leftover(stored: StoredModel) -> bool:
    span = _span(stored)
    return span is not None and 0 <= span[1] - stored.flatbuffer_end < MAX_LEFTOVER


def is_best_copied(stored: StoredModel) -> bool:
    """Whether to write an unchanged model as it was read, so that even a signature stays true."""
    if _is_leftover(stored):  # no reason to leave weights unaligned
        return all(buffer.offset % DATA_ALIGNMENT == 0 for buffer in stored.buffers)
    return _span(stored) is not None


def immovable(model: Model) -> Buffer | None:
    """The part of the file that must stay at its offset."""
    stored: StoredModel | None = model.stored
    if stored is None or (span := _span(stored)) is None or not may_point(model):
        return None
    if _is_leftover(stored) and not npu_code(model.nodes(), len(stored.whole)):
        return None
    return stored.whole.part(*span)
