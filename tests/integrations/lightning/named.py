"""Functions that a YAML config names by their import path."""


def is_right(output, batch):
    return (output.argmax(-1) == batch[1]).any(1)


def count_batches(module, batches):
    return {"batches": len(batches)}
