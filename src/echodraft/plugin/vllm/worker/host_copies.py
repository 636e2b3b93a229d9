"""Keep copies from the device to the host asynchronous under confidential computing.

There, a copy blocks the host until its stream has caught up, whatever `non_blocking` says. vLLM
hands the copies on its dedicated streams to a thread, and has later events wait for that thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import async_utils


class HostCopies:
    """A copy is complete once an event that was recorded after it is."""

    def __init__(self, device: torch.device) -> None:
        is_confidential = current_platform.is_confidential_compute()
        self._stream = async_utils.new_d2h_stream(device) if is_confidential else None

    @contextmanager
    def copying(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Gives the tensor to copy within the context."""
        if self._stream is None:
            yield tensor
            return
        snapshot = tensor.clone()  # the next step may overwrite the tensor before the thread runs
        main_stream: Any = torch.accelerator.current_stream(tensor.device)
        with async_utils.stream(self._stream, main_stream):
            self._stream.wait_stream(main_stream)
            yield snapshot

    def to_numpy(self, tensor: torch.Tensor | None) -> NDArray[Any] | None:
        if tensor is None:
            return None
        with self.copying(tensor) as source:
            return async_utils.async_copy_to_np(source)
