"""The measures under Hugging Face's ``Trainer``."""

from .adapter import GeometryCallback

__all__ = ["GeometryCallback"]
