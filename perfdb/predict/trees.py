"""Gradient-boosted trees, which are stored in LightGBM's text form. LightGBM is slow to import, so it loads late."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SETTINGS = {
    "verbose": -1,
    "num_threads": 1,  # OpenMP's threads spin while they wait, which is ruinous beside a busy service
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 63,
    "min_data_in_leaf": 5,
    "feature_fraction": 0.4,
}


def fit_trees(features: NDArray[Any], targets: NDArray[Any], rounds: int, **settings: Any) -> str:
    """A model as text. `settings` are LightGBM's; the default is a least-squares fit. It releases the GIL."""
    import lightgbm

    settings = _SETTINGS | settings
    return lightgbm.train(settings, lightgbm.Dataset(features, targets, params=settings), rounds).model_to_string()


class Trees:
    def __init__(self, text: str) -> None:
        import lightgbm

        self._booster = lightgbm.Booster(model_str=text)

    def predict(self, features: NDArray[Any]) -> NDArray[np.float64]:
        """One value for each row."""
        return np.asarray(self._booster.predict(features, num_threads=1))
