"""Gradient-boosted trees, which are stored in LightGBM's text form. LightGBM is slow to import, so it loads late."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

HOW_TO_INSTALL = "hipfind's predict extra: pip install '.[predict]'"
_SETTINGS: dict[str, Any] = {
    "verbose": -1,
    "num_threads": 1,  # OpenMP's threads spin while they wait, which is ruinous beside a busy service
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 63,
    "min_data_in_leaf": 5,
    "feature_fraction": 0.4,
}


def has_lightgbm() -> bool:
    """It is an extra, since with SciPy it is as large as all the rest."""
    return find_spec("lightgbm") is not None


def fit_trees(features: NDArray[Any], targets: NDArray[Any], rounds: int, settings: dict[str, Any]) -> str:
    """A model as text. `settings` are LightGBM's; the default is a least-squares fit. It releases the GIL."""
    import lightgbm

    settings = _SETTINGS | settings
    return lightgbm.train(settings, lightgbm.Dataset(features, targets, params=settings), rounds).model_to_string()


def hush() -> None:
    """LightGBM keeps its log level for each thread. One that grows trees that another began must call this first."""
    GrowingTrees(np.zeros((1, 1)))


class GrowingTrees:
    """Trees that grow one at a time, on a loss whose derivatives the caller works out."""

    def __init__(self, features: NDArray[Any], **settings: Any) -> None:
        import lightgbm

        settings = {**_SETTINGS, "objective": "none", "lambda_l2": 1.0, "feature_pre_filter": False, **settings}
        self._values: NDArray[Any] = np.zeros(len(features))
        self._booster = lightgbm.Booster(settings, lightgbm.Dataset(features, self._values, params=settings))
        self._can_split = len(features) >= 2 * settings["min_data_in_leaf"] and bool(np.ptp(features, axis=0).any())

    def grow(self, slopes: NDArray[Any], curvatures: NDArray[Any]) -> NDArray[Any]:
        """Adds a tree, and gives the new value of each row."""
        if self._can_split:
            self._booster.update(fobj=lambda *_: (slopes, curvatures))
            self._booster.eval_train(self._note_values)
        return self._values

    def text(self) -> str:
        return self._booster.model_to_string()

    def _note_values(self, values: NDArray[Any], _: object) -> list[tuple[str, float, bool]]:
        """LightGBM shows its running sums only to a metric."""
        self._values = values
        return []


class Trees:
    def __init__(self, text: str) -> None:
        import lightgbm

        self._booster = lightgbm.Booster(model_str=text)

    def predict(self, features: NDArray[Any]) -> NDArray[np.float64]:
        """One value for each row."""
        return np.asarray(self._booster.predict(features, num_threads=1))
