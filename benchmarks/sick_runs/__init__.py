"""Training runs with known faults, and healthy ones, to score diagnoses on."""
