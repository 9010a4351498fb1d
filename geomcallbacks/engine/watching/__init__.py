"""Watching every step of training: the loss, the gradients and the weights."""
