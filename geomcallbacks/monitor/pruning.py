"""The one error from a user's function that is meant to end the run."""

import sys


def is_pruning(error: BaseException) -> bool:
    """Optuna is optional, and whoever raises its ``TrialPruned`` has imported it."""
    optuna = sys.modules.get("optuna")
    return optuna is not None and isinstance(error, optuna.TrialPruned)
