"""Finding a model's task by watching the user's own step, and by experiment."""
