"""The LLC settings of the recipes that look for developmental stages."""

from dataclasses import dataclass
from typing import Any, Literal

from geomcallbacks import LLC, Every, HeldOut


@dataclass(frozen=True)
class Chains:
    """Holds ``LLC``'s arguments, and how many training ``examples`` it samples minibatches from."""

    examples: int = 8192
    batch_size: int = 64
    nbeta: float | Literal["auto"] = "auto"
    localization: float | Literal["auto"] = "auto"
    step_size: float | Literal["auto"] = "auto"
    chains: int = 4
    draws: int = 200
    burn_in: int | None = None

    def callback(self, group: str, data: Any, every: Every | None) -> LLC:
        sampled = HeldOut(
            groups={group: data}, size=self.examples, batch_size=self.batch_size, model="net"
        )
        return LLC(
            sampled,
            every=every,
            nbeta=self.nbeta,
            localization=self.localization,
            step_size=self.step_size,
            chains=self.chains,
            draws=self.draws,
            burn_in=self.burn_in,
        )
