"""Trying what was found for one group on the next, which is far cheaper than a new search."""

from typing import Any

import torch

from ..losses import LossSource, reported_loss
from ..runner import Runner
from .finding import Finding
from .matching import Matcher, are_close


@torch.no_grad()
def holds_for(group: str, finding: Finding, runner: Runner, output: Any) -> bool:
    """Whether the step that bore it out comes to its loss of this ``output``, on this group too."""
    objective, step = finding.objective, runner.setting.steps.get(finding.checked_by or "")
    task, is_plain = objective.task, objective.loss_source is LossSource.CRITERION
    if not (step and task and is_plain) or finding.has_doubts or finding.runs_steps:
        return False
    index, drawn = list(runner.drawn).index(group), runner.drawn[group][0]
    try:
        with runner.rehearsing(steps=True):
            data = runner.on_device(drawn, 0, index)
            fit = Matcher(data, drawn.examples, [task.shift]).fit(task, task.read(data), output)
            if fit is None:
                return False
            ours = fit.mean()
            result = runner.program("the step", lambda batch: step(index, batch)).run(data)
        theirs = result if isinstance(result, torch.Tensor) else reported_loss(result)
        return theirs is not None and are_close(ours, float(theirs), fit.scores)
    except Exception:  # the search will say what is wrong
        return False
