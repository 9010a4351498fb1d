"""What can be read from a layer about the labels."""
