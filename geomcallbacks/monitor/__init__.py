"""The Monitor, which runs the measures and the detector under any training loop."""
