"""TensorBoard's event files: PyTorch's scalars, and TensorFlow's, which are tensors."""

from pathlib import Path

from geomcallbacks.errors import SetupError

from .rows import Log, Row

STEP = "global_step"


def read_events(path: Path) -> Log:
    """Reads one file, or all those in a folder in the order in which they were begun."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    def begun(file: Path) -> float:
        # A name has the time to a second, and then a host and counts that don't sort.
        return next((event.wall_time for event in LegacyEventFileLoader(str(file)).Load()), 0)

    rows: list[Row] = []
    scalars = set()  # only a tag's first value need say what it is
    for file in [path] if path.is_file() else sorted(sorted(path.glob("*tfevents*")), key=begun):
        for event in LegacyEventFileLoader(str(file)).Load():
            found = {}
            for value in event.summary.value:
                if value.metadata.plugin_data.plugin_name == "scalars":
                    scalars.add(value.tag)
                if value.HasField("simple_value"):
                    found[value.tag] = value.simple_value
                elif value.tag in scalars and value.HasField("tensor"):
                    found[value.tag] = float(make_ndarray(value.tensor).item())
            if found:
                rows.append(Row(len(rows) + 1, found | {STEP: float(event.step)}))
    if not rows:
        raise SetupError(f"{path} holds no TensorBoard scalars.")
    return Log(str(path), rows, "event")
