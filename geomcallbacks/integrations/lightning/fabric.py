"""A loop under Fabric as a Host."""

from typing import Any

import torch

from geomcallbacks.checks import is_a
from geomcallbacks.monitor.loop_host import LoopHost

from .host import TRUE_PRECISIONS, autocast_dtype, require_supported


def is_set_up_by_fabric(module: object) -> bool:
    return is_a(module, "_FabricModule")


class FabricHost(LoopHost):
    """Runs the module inside Fabric's wrapper, with the wrapper's conversion of its inputs."""

    def __init__(self, wrapper: Any, *arguments: Any) -> None:
        super().__init__(wrapper.module, *arguments)
        self._engine, self._precision = wrapper._strategy, wrapper._strategy.precision

    def require_supported(self) -> None:
        require_supported(self._engine)

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        return super().transfer(self._precision.convert_input(batch) if self._casts else batch, 0)

    def half_precision(self) -> torch.dtype | None:
        return autocast_dtype(self._precision.precision) or super().half_precision()

    def sets_default_dtype(self) -> bool:
        return self._precision.precision in TRUE_PRECISIONS

    @property
    def _casts(self) -> bool:
        """In mixed precision Fabric rounds the inputs too, which a pass in float32 must not."""
        return autocast_dtype(self._precision.precision) is None
