"""What scripts ask about their place among several processes. Here the script is always the only one."""

import contextlib
import logging
from typing import Any


class Accelerator:
    is_main_process = True
    is_local_main_process = True
    num_processes = 1
    process_index = 0
    print = staticmethod(print)

    def wait_for_everyone(self) -> None:
        pass

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return model


class OnlyProcess:
    """For a config."""

    use_cpu: bool
    log_level: str
    world_size = 1
    process_index = 0
    local_process_index = 0
    should_log = True
    should_save = True

    @property
    def n_gpu(self) -> int:
        import torch

        return int(torch.cuda.is_available() and not self.use_cpu)

    @property
    def device(self) -> Any:
        """For the script's own tensors."""
        import torch

        return torch.device("cuda" if self.n_gpu else "cpu")

    def get_process_log_level(self) -> int:
        return (
            logging.WARNING if self.log_level == "passive" else int(getattr(logging, self.log_level.upper()))
        )

    def main_process_first(self, *_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
