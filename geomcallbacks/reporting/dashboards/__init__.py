"""Figures and tables for TensorBoard and W&B. Only the one in use is imported."""
