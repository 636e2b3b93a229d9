"""Every hook that the plugin puts into SGLang."""

from collections.abc import Iterable
from typing import Any

from echodraft.plugin.hooks import Hook, install

_SPECULATIVE = "sglang.srt.speculative"
_OURS = "echodraft.plugin.sglang"

CREATE_WORKER = Hook(
    target=f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.create_worker",
    replacement=f"{_OURS}.selection:create_worker",
    reason="a plugin cannot register a worker under the name of a built-in algorithm",
    flag="ECHODRAFT",
    retired_by="a registry of NGRAM drafters",
)

# Applied in every process, since the arguments are not known yet. They act only under NGRAM.
LOAD_HOOKS = (
    CREATE_WORKER,
    Hook(
        target=f"{_SPECULATIVE}.spec_decoding_metrics.populate_spec_info",
        replacement=f"{_OURS}.metrics:populate_spec_info",
        reason="a response's acceptance rate assumes that every step drafts the full width",
        flag="ECHODRAFT",
        retired_by="counting proposed drafts from cap_lens",
    ),
)

# Applied in the scheduler, when it makes our worker.
WORKER_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.NgramCorpus",
        replacement=f"{_OURS}.corpora:ExternalCorpora",
        reason="the NGRAM worker always compiles and allocates the stock corpus",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a registry of NGRAM drafters",
    ),
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.move_accept_tokens_to_target_kvcache",
        replacement=f"{_OURS}.verify_input:move_unless_chain",
        reason="the NGRAM worker moves KV even after a chain, whose tokens are in place",
        flag="ECHODRAFT_DRAFTER",
        retired_by="skipping the move when the draft is a chain",
    ),
    Hook(
        target=f"{_SPECULATIVE}.external_corpus_manager.ExternalCorpusManager.check_pending_load",
        replacement=f"{_OURS}.corpora:check_pending_load",
        reason="each rank starts to use a corpus when its own thread has loaded it",
        flag="ECHODRAFT_DRAFTER",
        retired_by="committing a corpus on all ranks together",
    ),
    Hook(
        target="sglang.srt.managers.scheduler_components.metrics_reporter"
        ".SchedulerMetricsReporter.report_decode_stats",
        replacement=f"{_OURS}.metrics:report_decode_stats",
        reason="the logged acceptance rate assumes that every step drafts the full width",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting proposed drafts from cap_lens",
    ),
)


def apply_hook(target: str, replacement: Any) -> None:
    """Register a hook with SGLang, which applies it once all plugins have loaded."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    kind = HookType.REPLACE if isinstance(replacement, type) else HookType.AROUND
    HookRegistry.register(target, replacement, kind)


def install_now(hooks: Iterable[Hook]) -> None:
    """Apply hooks after the plugins have loaded, and check that they took."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    check = install(hooks, apply_hook)
    HookRegistry.apply_hooks()
    check()
