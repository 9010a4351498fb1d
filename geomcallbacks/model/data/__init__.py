"""The held-out examples: drawing them, their batches and their targets."""
