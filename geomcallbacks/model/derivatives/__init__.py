"""Gradients and curvature of the held-out loss."""
