"""One measurement for ``trainer.validate``."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer

from geomcallbacks.console import Console
from geomcallbacks.history import History
from geomcallbacks.model.ranks import Ranks
from geomcallbacks.monitor.measuring import Measurer
from geomcallbacks.monitor.publisher import Publisher
from geomcallbacks.monitor.roster import Roster

from . import trainer_facts
from .host import make_subject

if TYPE_CHECKING:
    from .hooks import RunCallback


def measure_once(trainer: Trainer, members: Sequence["RunCallback"], console: Console) -> None:
    """Publish the values. A fit's history stays as it is: these weights may be of another step."""
    earlier, history = members[0].history, History()
    measuring = [callback for member in members for callback in member.measures()]
    for member in members:
        member.history = history
    try:
        with torch.inference_mode(False):
            roster = Roster(measuring, partial(make_subject, trainer, trainer.lightning_module))
            ranks = Ranks(trainer.global_rank, trainer.world_size)
            measurer = Measurer(roster.active, trainer.global_step, ranks)
            outcome = measurer.measure()
        measurer.report(outcome, console, first=True)
        publisher = Publisher(trainer, history, console)
        for entry in outcome.entries:
            history.add(entry)
        publisher.publish(trainer_facts.logger_step(trainer), {})
    finally:
        for member in members if earlier.path else ():
            member.history = earlier
