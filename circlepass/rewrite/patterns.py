"""Refuses a pattern that could never match, when its rule is defined."""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.errors import UsageError, did_you_mean
from circlepass.ops.options import option_fields, settings_of
from circlepass.ops.table import ROWS
from circlepass.rewrite.terms import Apply, Term


def check_pattern(rule: str, pattern: object) -> None:
    """A family passes if one of its operators has those options and takes those operands."""
    for term in _applications(pattern):
        problems = [_problem(op, term) for op in sorted(term.ops)]
        if all(problems):
            raise UsageError(f"the pattern of {rule} cannot match: {problems[0]}")


def _applications(term: object) -> Iterator[Apply]:
    if isinstance(term, Apply):
        yield term
    for part in term.parts if isinstance(term, Term) else ():
        yield from _applications(part)


def _problem(op: str, term: Apply) -> str:
    for key, setting in term.options.items():
        if key not in option_fields(op):
            return f"{op} has no option {key}{did_you_mean(key, option_fields(op))}"
        known = settings_of(op, key)
        if known and isinstance(setting, str) and setting not in known:
            return f"{key} cannot be {setting}{did_you_mean(setting.upper(), known)}"
    names = ROWS[op].operands if op in ROWS else ("any*",)
    has_rest = bool(term.operands) and term.operands[-1] is ...
    count = len(term.operands) - has_rest
    least = 0 if has_rest else sum(not name.endswith("?") for name in names)
    if names[0].endswith("*") or least <= count <= len(names):
        return ""
    return f"{op} takes the operands ({', '.join(names)}), not {count}; `...` stands for the rest"
