"""Adapters for other libraries. Each module needs its library installed."""
