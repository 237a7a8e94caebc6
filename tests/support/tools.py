"""Programs and packages that only some tests need."""

import os

import pytest


def require(found, reason):
    """Returns `found`, or skips the test. In CI, which installs them all, a missing one fails the test instead."""
    if not found:
        if os.environ.get("TEST_TOOLS_REQUIRED"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)
    return found
