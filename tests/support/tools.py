"""What only some runs of the tests have: programs, packages, and the time for every case."""

import os

import pytest

THOROUGH = bool(os.environ.get("TEST_THOROUGH"))
thorough = pytest.mark.skipif(not THOROUGH, reason="CI has no time for it: set TEST_THOROUGH=1")


def require(found, reason):
    """Returns `found`, or skips the test. In CI, which installs them all, a missing one fails the test instead."""
    if not found:
        if os.environ.get("TEST_TOOLS_REQUIRED"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)
    return found


def is_spared_twin(solver):
    """A dynamic solver has its static twin's source, so some of its builds wait for a thorough run."""
    return solver.id.endswith("_dynamic") and not THOROUGH
