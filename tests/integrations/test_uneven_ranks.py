import json
from pathlib import Path

import pytest
from processes import IN_PROCESSES, run_script


@pytest.mark.slow
@IN_PROCESSES
def test_a_rank_waits_past_the_timeout_and_all_halve_the_batch_when_one_must():
    run_script("integrations.uneven_ranks")
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert [steps for steps, _ in first.values()] == [[0, 1], [0, 1, 2], [0, 1, 2]]
    losses = first["heldout_loss/b"][1]
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-5)
