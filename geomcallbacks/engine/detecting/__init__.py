"""The detector in a live run: what it follows, and what is done about its events."""
