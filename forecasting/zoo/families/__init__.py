"""Importing this registers every family."""

from . import arithmetic, finetuning, images, language, regression, sequences, vectors

__all__ = ["arithmetic", "finetuning", "images", "language", "regression", "sequences", "vectors"]
