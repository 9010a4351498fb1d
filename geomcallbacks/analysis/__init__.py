"""Takes the callbacks' measurements on finished models instead of during a fit."""

from .running import analyze

__all__ = ["analyze"]
