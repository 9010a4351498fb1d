"""Running a model or a dataset so that nothing about it, or the process, is changed by that."""
