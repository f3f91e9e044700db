"""Importing this refuses an installation that cannot work, and that pip cannot rule out."""

import numpy as np

_INSTALL = (
    "Run `pip install --upgrade tensorflow`, or the same for another of its distributions, such "
    "as tensorflow-cpu."
)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def require_working_versions() -> None:
    needs = "sampled_seq_loss needs TensorFlow 2.16 or later"
    try:
        from tensorflow import __version__ as found
    except ImportError as error:
        raise ImportError(f"{needs}, and cannot import it ({error}). {_INSTALL}") from error
    if _release(found) < (2, 16):
        raise ImportError(f"{needs}. Found: {found}. {_INSTALL}")

    import keras  # Only now, since it imports TensorFlow too.

    # Its variables call `np.array(copy=None)`, which would first fail after the training.
    if _release(keras.__version__) >= (3, 16) and _release(np.__version__) < (2, 0):
        raise ImportError(
            f"Keras {keras.__version__} cannot save a model with NumPy {np.__version__}. Run "
            '`pip install "keras<3.16"`, or move to NumPy 2, which needs TensorFlow 2.18 or later.'
        )


require_working_versions()
