"""The fitted network that the drafter starts from."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echodraft.kernels.drafter.features import NUM_FEATURES
from echodraft.kernels.drafter.model import HIDDEN

PRIOR_PATH = Path(__file__).with_name("prior.npy")


def load_prior() -> NDArray[np.int16]:
    """[NUM_FEATURES + 1, HIDDEN] in Q8: an embedding for each feature, then the output layer."""
    prior: NDArray[np.int16] = np.load(PRIOR_PATH)
    if prior.shape != (NUM_FEATURES + 1, HIDDEN):
        raise RuntimeError(
            f"{PRIOR_PATH} was fitted for other features: run benchmarks/fit_prior.py"
        )
    return prior
