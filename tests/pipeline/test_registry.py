"""Each name stands for one pass."""

import pytest

from circlepass.errors import InternalError, UsageError
from circlepass.passes.simplify import reshape, views
from circlepass.pipeline.default import PHASES
from circlepass.pipeline.registry import Registry, builtin_passes
from circlepass.rewrite import narrow


def test_a_built_in_name_that_is_registered_twice_is_an_error(monkeypatch):
    twin = narrow("merge_views", "", views.merge_views)
    monkeypatch.setattr(reshape, "merge_views", twin, raising=False)
    with pytest.raises(InternalError, match="two passes are named merge_views"):
        builtin_passes.__wrapped__()


def test_two_rules_of_plugins_may_not_share_a_name():
    with pytest.raises(UsageError, match="two rules"):
        Registry([narrow(name, "", views.merge_views) for name in ("mine", "Mine")])


def test_the_default_order_names_only_passes():
    assert {name for names in PHASES.values() for name in names} < {
        p.name for p in builtin_passes()
    }
