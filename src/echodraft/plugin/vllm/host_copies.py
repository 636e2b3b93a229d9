"""Keep copies from the device to the host asynchronous under confidential computing.

There, a copy blocks the host until its stream has caught up, whatever `non_blocking` says. vLLM
hands the copies on its dedicated streams to a thread, and has later events wait for that thread.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import async_utils


def copy_context(
    device: torch.device,
) -> Callable[[torch.Tensor], AbstractContextManager[torch.Tensor]]:
    """Returns a context manager that takes a tensor, and gives the one to copy within it.

    The copy is complete once an event that was recorded after the context is.
    """
    if not current_platform.is_confidential_compute():
        return nullcontext
    copy_stream = async_utils.new_d2h_stream(device)

    @contextmanager
    def on_copy_stream(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        snapshot = tensor.clone()  # the next step may overwrite the tensor before the thread runs
        main_stream = torch.accelerator.current_stream(device)
        with async_utils.stream(copy_stream, main_stream):
            copy_stream.wait_stream(main_stream)
            yield snapshot

    return on_copy_stream
