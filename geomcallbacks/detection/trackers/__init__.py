"""Each follows one thing about a group, a reading at a time."""
