"""Writes a model's source file and header."""

from __future__ import annotations

import os
import re
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from circlepass.codegen.resolver import registrations
from circlepass.codegen.text import Call, header_text, identifier, source_text
from circlepass.errors import CirclepassWarning, DoesNotFitError, UsageError
from circlepass.formats import model_bytes, read_model
from circlepass.formats.files import atomic_output, check_writable, user_path
from circlepass.formats.writer import stripped_bytes
from circlepass.ir import Model
from circlepass.targets import find_target
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.plans import plan_refusal
from circlepass.targets.micro.results import generated_feeds, results_of
from circlepass.validate.entries import shared_entries
from circlepass.validate.file_runner import Arrays
from circlepass.validate.inputs import NoInputsError
from circlepass.validate.runtimes import at_stated_sizes
from circlepass.validate.samples import each_sample
from circlepass.validate.sandbox import RunError
from circlepass.validate.sources import Records

ENDINGS = (".cc", ".cpp", ".cxx")


@dataclass(frozen=True)
class Firmware:
    """Print it for what the command prints."""

    source: Path
    header: Path
    arena: int
    is_measured: bool
    flash: int
    operators: list[str]  # the resolver's methods

    def __str__(self) -> str:
        estimate = "" if self.is_measured else " (our estimate, not measured in tflite-micro)"
        return (
            f"arena: {self.arena:,} bytes{estimate}; flash: {self.flash:,}; "
            f"operators to register: {len(self.operators)}\nwrote {self.source} and {self.header}"
        )


def write_firmware(
    model: Model, path: str | os.PathLike[str], name: str | None, strip: bool, samples: Records
) -> Firmware:
    source, header = _paths(path, model)
    name = _prefix(source, name)
    _require_taken(model)
    is_as_read = model.stored is not None and not model.edited
    data = bytes(model.stored.whole.view) if is_as_read else model_bytes(model)
    written = read_model(data)
    if strip:
        written = read_model(data := stripped_bytes(written))
    written.label = model.label
    arena = arena_of(written)
    call = _test_call(model, written, samples)
    texts = {
        header: header_text(model, name, arena, call),
        source: source_text(model, data, name, header.name, call),
    }
    with ExitStack() as stack:  # both files or neither
        for target, text in texts.items():
            file = stack.enter_context(atomic_output(target, model.source))
            file.write(text.encode())
            file.flush()
    return Firmware(source, header, *arena, len(data), registrations(model))


def _paths(path: str | os.PathLike[str], model: Model) -> tuple[Path, Path]:
    source = Path(user_path(path))
    if source.suffix.lower() not in ENDINGS:
        raise UsageError(f"{path}: the name of a source file must end in {', '.join(ENDINGS)}")
    if not source.name.isprintable() or re.search(r'["\\?]', source.name):
        raise UsageError(f"{path}: an #include cannot name such a file")
    paths = source, source.with_suffix(".h")
    for each in paths:
        check_writable(each)
        if os.path.realpath(each) == os.path.realpath(model.label):
            raise UsageError(f"{each}: it would overwrite the model")
    return paths


def _prefix(source: Path, name: str | None) -> str:
    if name is None:
        name = identifier(source.stem)
        return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise UsageError(f"the name must be a C identifier that starts with a letter, not {name!r}")
    return name


def _require_taken(model: Model) -> None:
    way = "`circlepass --target micro` legalises what it can"
    if model.format != "tflite":
        raise DoesNotFitError(f"{model.label}: TFLite Micro reads only .tflite files; {way}")
    for each in find_target("micro").refusals(model):
        cause = f"TFLite Micro refuses {each.node.title}: {each.reason}"
        raise DoesNotFitError(f"{model.label}: {cause}; {way}")
    for cause in plan_refusal(model):
        raise DoesNotFitError(f"{model.label}: {cause}; `circlepass --target micro` drops it")
    if others := [repr(each.key) for each in model.signatures if each.graph is not model.main]:
        message = f"the firmware calls only the main graph, and not {', '.join(others)}"
        warnings.warn(message, CirclepassWarning, stacklevel=4)


def _test_call(model: Model, written: Model, samples: Records) -> Call | None:
    """LiteRT rounds otherwise, so only the wheel can say what a board must give."""
    try:
        feed = (
            _first_sample(model, samples) if samples else generated_feeds(model, 0, ["normal"])[0]
        )
        return Call(feed, results_of(written, [feed])[0])
    except (RunError, NoInputsError) as error:
        message = f"wrote no self-test, since the model did not run here: {error}"
        warnings.warn(message, CirclepassWarning, stacklevel=4)
        return None


def _first_sample(model: Model, samples: Records) -> Arrays:
    main = next(each for each in shared_entries(model, model) if each.graph is model.main)
    entry = at_stated_sizes(main, model)
    for sample in each_sample(samples, [entry]):
        given = {entry.inputs[slot]: array for slot, array in sample.calls[entry.key].items()}
        return [given[value] for value in model.main.inputs]
    raise UsageError("--inputs holds no sample")
