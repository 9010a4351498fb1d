"""Runs the measures and the detector under any training loop. Start reading at ``engine.py``."""
