"""Set up a device's runtime in an environment of its own. With no name, list them all."""

from __future__ import annotations

from circlepass.cli.console import say
from circlepass.cli.options import Parser
from circlepass.errors import UsageError
from circlepass.targets import runtimes
from circlepass.validate.runner import Runtime
from circlepass.validate.runtimes import breakage


def main(arguments: list[str]) -> int:
    known = runtimes()
    parser = Parser("install", __doc__)
    parser.add_argument("name", nargs="?", choices=list(known), help="the runtime")
    parser.add_argument("--remove", action="store_true", help="delete its environment")
    args = parser.parse_args(arguments)
    if args.name is None:
        if args.remove:
            parser.error("--remove needs the name of a runtime")
        for name, runtime in known.items():
            say(f"{name}: {_state(runtime)}")
        return 0
    runtime = known[args.name]
    if args.remove:
        runtime.installation.remove()
        say(f"{runtime.name}: {_state(runtime)}")
        return 0
    if not runtime.is_installed or breakage(runtime):
        say(f"installing {runtime.name} in {runtime.installation.folder}")
        runtime.installation.install()
        if cause := breakage(runtime):
            raise UsageError(f"{runtime.name} is installed, but does not work: {cause}")
    say(f"{runtime.name}: ready")
    return 0


def _state(runtime: Runtime) -> str:
    if not runtime.is_installed:
        return f"not installed ({runtime.installation.command})"
    cause = breakage(runtime)
    return f"broken: {cause}" if cause else "ready"
