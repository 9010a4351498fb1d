"""The topics of a history's ``Info`` entries. The file format's page says what each holds."""

INFERRED, TITLES, DETECTOR, ALERT, STOPPED = "inferred", "titles", "detector", "alert", "stopped"
DEFINITIONS, BASELINE, UNCONFIRMED = "definitions", "baseline", "unconfirmed"
ANALYSIS, MODEL, NOTES = "analysis", "model", "notes"
READING = "reading"
"""How another program's log was read. It is never stored."""
