"""The topics of a history's ``Info`` entries. The file format's page says what each holds."""

INFERRED, TITLES, DETECTOR, ALERT, STOPPED = "inferred", "titles", "detector", "alert", "stopped"
DEFINITIONS, BASELINE, UNCONFIRMED = "definitions", "baseline", "unconfirmed"
ANALYSIS, MODEL, NOTES = "analysis", "model", "notes"
WEIGHTS, FEATURES = "weights", "features"
FIRST_LOSSES, JUMP, STILL = "first_losses", "jump", "still"
READING, LOSSES = "reading", "losses"
"""How another program's log was read, and where it has its losses. These are never stored."""
