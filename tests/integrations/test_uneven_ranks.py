import json
import subprocess
import sys
from pathlib import Path

import pytest
from kit import loopback_environment


def test_a_rank_waits_past_the_timeout_and_all_halve_the_batch_when_one_must():
    script = Path(__file__).with_name("uneven_ranks.py")
    subprocess.run([sys.executable, script], env=loopback_environment(), check=True, timeout=200)
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert [steps for steps, _ in first.values()] == [[0, 1], [0, 1, 2], [0, 1, 2]]
    losses = first["heldout_loss/b"][1]
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-5)
