"""Measuring in several processes: who does what, and weights that are spread over them."""
