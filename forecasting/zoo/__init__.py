"""Small training runs of many kinds, from which the forecast learns what curves go on to do."""
