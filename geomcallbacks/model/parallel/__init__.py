"""Measuring in several processes: who does what, and weights that FSDP2 has spread over them."""
