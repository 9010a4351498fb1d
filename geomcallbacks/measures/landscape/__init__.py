"""The measures that take derivatives of the loss."""
