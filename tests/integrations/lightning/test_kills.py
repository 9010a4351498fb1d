import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from geomcallbacks import History


def test_twenty_kills_leave_the_history_of_an_unbroken_run():
    script = Path(__file__).with_name("killed.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[2])}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=500)
    whole, killed = History.load("whole"), History.load("killed")
    pd.testing.assert_frame_equal(killed.to_frame(), whole.to_frame())
    assert killed.events == whole.events != []
