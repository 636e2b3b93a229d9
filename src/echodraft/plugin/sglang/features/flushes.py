"""Keep the memory through the cache flushes that come with new weights.

The KV cache is stale then, but the last epoch's text is the best draft for the next.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from echodraft.plugin.hooks import hook


@hook(
    "sglang.srt.managers.scheduler_components.weight_updater"
    ".SchedulerWeightUpdaterManager.__post_init__",
    flag="ECHODRAFT_DRAFTER",
    retired_by="telling a worker why its cache is flushed",
)
def keep_the_memory(original: Callable[..., None], updater: SchedulerWeightUpdaterManager) -> None:
    """The cache flush that comes with new weights or sleep would clear the drafter's memory."""
    original(updater)
    flush, worker = updater.flush_cache, updater.draft_worker

    def flush_all_but_the_memory(*args: Any, **kwargs: Any) -> bool:
        before, worker.keeps_memory = worker.keeps_memory, True
        try:
            return flush(*args, **kwargs)
        finally:
            worker.keeps_memory = before

    updater.flush_cache = flush_all_but_the_memory
