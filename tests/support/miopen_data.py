"""MIOpen's sample files, which are kept beside the checkout and not in it."""

from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[3] / "shared" / "miopen" / "data"


def miopen_data(name):
    """The path of a sample file or folder. Skips the test where there is none."""
    if not (_FOLDER / name).exists():
        pytest.skip(f"the MIOpen sample ../shared/miopen/data/{name} is absent")
    return _FOLDER / name
