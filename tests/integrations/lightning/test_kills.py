import pandas as pd
import pytest
from processes import IN_PROCESSES, run_script

from geomcallbacks import History


@pytest.mark.slow
@IN_PROCESSES
def test_twenty_kills_leave_the_history_of_an_unbroken_run():
    run_script("integrations.lightning.killed")
    whole, killed = History.load("whole"), History.load("killed")
    pd.testing.assert_frame_equal(killed.to_frame(), whole.to_frame())
    assert killed.events == whole.events != []
