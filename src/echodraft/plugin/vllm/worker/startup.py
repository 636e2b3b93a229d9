"""Choose a worker's shape as vLLM builds the attention backends, and set the worker up for it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.distributed.constants import default_pg_timeout
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_pp_group
from vllm.distributed.utils import get_cpu_distributed_timeout_or_none
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.vllm import hooking, processes
from echodraft.plugin.vllm.config import sizing
from echodraft.plugin.vllm.config.backends import SLOWER_UNDER_LOAD
from echodraft.plugin.vllm.config.capabilities import (
    Capabilities,
    Facts,
    Feature,
    capabilities,
    describe_capacity,
)
from echodraft.plugin.vllm.config.facts import ranks_run_in_step, read_facts
from echodraft.plugin.vllm.wire import settings_of, spec_of
from echodraft.plugin.vllm.worker import backends, grammar, graphs, sampling
from echodraft.plugin.vllm.worker.speculator import EchodraftSpeculator, choose_backend
from echodraft.plugin.vllm.worker.trees import set_up as trees
from echodraft.plugin.vllm.worker.trimming.local import LocalTrimmer
from echodraft.plugin.vllm.worker.trimming.pipeline import PipelineTrimmer
from echodraft.plugin.vllm.worker.trimming.untrimmed import Untrimmed
from echodraft.policy.shape import Server, Shape

logger = logging.getLogger("vllm.echodraft")

_SHAPES = {
    Shape.UNIFORM: "one width a step",
    Shape.RAGGED: "a length for each request, where that pays",
    Shape.DEVICE: "a length for each request, under variable-length graphs",
}


def check_other_instances(config: VllmConfig) -> None:
    """Compare flags with the other stages and ranks. The speculator compares those of its stage."""
    parallel, flags = config.parallel_config, settings_of(config).flags
    # Another rank may still be starting, so it gets as long as a collective gives it.
    patience = get_cpu_distributed_timeout_or_none() or default_pg_timeout
    if parallel.pipeline_parallel_size > 1:
        Ranks(get_pp_group()).require_same_flags(flags, patience)
    if ranks_run_in_step(config) and not parallel.enable_elastic_ep:  # whose ranks join at any time
        Ranks(get_dp_group()).require_same_flags(flags, patience)
    if _nixl_misses_state_sizes(config):
        hooking.install(processes.NIXL_WORKER, flags)


def _nixl_misses_state_sizes(config: VllmConfig) -> bool:
    """From vLLM 0.36 on, the handshake has each state's shape in place of `ssm_sizes`."""
    transfer, nixl = config.kv_transfer_config, ("NixlConnector", "NixlPushConnector")
    if transfer is None or not any(map(transfer.has_connector, nixl)):
        return False
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata

    is_shared = Feature.SHARED_STATE in read_facts(config).features
    return is_shared and "ssm_sizes" in NixlAgentMetadata.__dataclass_fields__


@contextmanager
def loaded_facts(runner: GPUModelRunner, kv_cache_config: KVCacheConfig) -> Iterator[Facts]:
    """Within it, the metadata builders are made for device lengths, if the model can have those.

    They go by vLLM's flag for adaptive verification. Set earlier, the flag would change the choice
    of backend, and stop a server that cannot take it. Left set, it would fail the check that vLLM
    makes after start-up. A builder that has read it still takes every step that it took without.
    """
    spec, facts = spec_of(runner.vllm_config), read_facts(runner.vllm_config)
    if Feature.VLLM_TRIMS in facts.features or capabilities(facts).device_refusal:
        yield facts
        return
    spec.enable_adaptive_verification = True  # FlashInfer declares by it
    facts = replace(facts, host_only=(*backends.host_only_parts(runner, kv_cache_config),))
    spec.enable_adaptive_verification = not facts.host_only
    try:
        yield facts
    finally:
        spec.enable_adaptive_verification = False


def choose_shape(
    runner: GPUModelRunner, facts: Facts, is_profiling: bool
) -> tuple[Untrimmed, bool]:
    """Returns the trimmer, and whether a step of unequal widths must wait for true context lengths.

    It reads only what vLLM derives from the configuration and the kind of device, so
    tensor-parallel ranks agree.
    """
    config, loaded = runner.vllm_config, backends.inspect(runner)
    stages = [loaded]
    if Feature.PIPELINE in facts.features and not is_profiling:
        stages = Ranks(get_pp_group()).gather(loaded)
    facts = replace(facts, backends=tuple(each for stage in stages for each in stage.supports))
    if not graphs.has_decode_graphs(runner.cudagraph_manager):  # a backend may have ruled them out
        facts = replace(facts, features=facts.features | {Feature.NO_DECODE_GRAPHS})
    able, widest = capabilities(facts), min(stage.widest_fast_step for stage in stages)
    trimmer = _untrimmed(runner, facts, able) or _trimmed(runner, facts, able, widest)

    if isinstance(speculator := runner.speculator, EchodraftSpeculator):
        layers = getattr(runner.cudagraph_manager, "tree_layers", None)
        longest = trimmer.widths[-1] - 1 if trimmer.widths else config.num_speculative_tokens
        seeds = sampling.extend_sampler(runner.rejection_sampler, speculator, layers, longest)
        if not is_profiling:
            length, width = config.num_speculative_tokens, config.uniform_decode_query_len
            capacity = describe_capacity(facts, length, width, bool(trimmer.widths))
            clauses = *speculator.description, *capacity, trimmer.mode, *seeds
            logger.info("echodraft: %s", "; ".join(clauses))
    is_async = bool(config.scheduler_config.async_scheduling)
    return trimmer, is_async and not loaded.takes_unequal_widths


def _untrimmed(runner: GPUModelRunner, facts: Facts, able: Capabilities) -> Untrimmed | None:
    settings, length = settings_of(runner.vllm_config), runner.vllm_config.num_speculative_tokens
    if Feature.VLLM_TRIMS in facts.features:
        return Untrimmed(runner, "vLLM's adaptive verification trims by our confidences")
    if Feature.NO_TRIMMING in facts.features:
        mode = "drafts are verified at full length (ECHODRAFT_TRIM=0)"
    elif able.shape is not Shape.FIXED:
        return None
    elif settings.has_default_length and 0 < (steps := settings.head_steps) < length:
        raise StartupError(
            f"ECHODRAFT_JOINT=1 would have every step verify {length} draft tokens in place of "
            f"the head's {steps}, because {able.reason}. Set ECHODRAFT_MAX_DRAFT={steps}, or a "
            "longer draft that you are willing to pay for."
        )
    else:
        mode = f"drafts are verified at full length, as in stock speculation ({able.reason})"
    mode += f", {SLOWER_UNDER_LOAD}"
    if settings.flags.live_flags is not None or settings.flags.max_draft == 0:
        mode += "; a pause stops the drafter, but every step keeps its draft rows"
    return Untrimmed(runner, mode)


def _trimmed(
    runner: GPUModelRunner, facts: Facts, able: Capabilities, widest_fast_step: int
) -> LocalTrimmer:
    """Ask for the shape's graphs, and make the trimmer that plans its steps."""
    config, steps = runner.vllm_config, facts.head_steps
    notes = [f"{able.device_refusal} rules out device lengths"] if able.device_refusal else []
    longest = config.num_speculative_tokens
    # A length that the command gives is kept, as are those of a schedule by batch size.
    may_shorten = settings_of(config).has_default_length and facts.scheduled_length is None
    if may_shorten:  # any more is for trees
        longest = min(longest, max(sizing.LONG_DRAFT_TOKENS, steps))
    fast = max(widest_fast_step - 1, steps)
    if may_shorten and fast < min(longest, runner.decode_query_len - 1):
        longest, cause = fast, "the attention backend takes a slower kernel for a longer one"
        notes.append(f"chains stop at {longest} tokens, because {cause}")
    # An instance that only prefills may verify no draft, whatever its length.
    widest = min(1 + longest, runner.decode_query_len)
    widths = sizing.step_widths(widest, min(steps, widest - 1))
    # A long draft must not cost the sampler more memory than a short one could.
    max_rows = get_max_chunk_logits(runner.vocab_size)
    tree_sizes, tree_server = {}, None
    if (no_trees := trees.refusal(runner, facts)) is None:
        most = min(max_rows, facts.token_budget)
        tree_sizes = graphs.tree_sizes(runner, runner.decode_query_len, most)
    if able.shape is not Shape.DEVICE:
        max_rows = max(max_rows, runner.max_num_reqs * facts.least_width)
    max_rows = min(max_rows, facts.token_budget)
    server = graphs.set_up(runner, able.shape, widths, max_rows, len(tree_sizes))
    if tree_sizes:
        tree_server = trees.set_up(runner, facts, server, tree_sizes)
        batches = f"{tree_server.max_batch_size} requests"
        notes.append(f"trees for up to {batches} where they pay, and else chains of {longest}")
    else:
        notes.append(f"{no_trees} rules out trees")
    if runner.structured_outputs_worker is not None:
        masks = hooking.extend(runner.structured_outputs_worker, grammar.NarrowMasks)
        masks.to_compile = sizing.with_trees(widths, tree_server)

    speculator = runner.speculator
    in_use = speculator.backend_name if isinstance(speculator, EchodraftSpeculator) else None
    lag = choose_lag(config, runner.device.type, in_use)
    if Feature.PIPELINE in facts.features:
        mode = "the last stage plans by earlier drafts, and the scheduler tells every stage"
    elif not lag:
        mode = "the worker waits for each draft and trims it"
    elif able.shape is Shape.DEVICE:
        mode = "the worker sets each step's total and never waits, the device shares it out"
    else:
        mode = "the worker trims by earlier drafts and never waits for the step in flight"
    mode = "; ".join([f"{mode}: {_SHAPES[able.shape]} ({able.reason})", *notes])
    return make_trimmer(runner, mode, server, lag, longest, tree_server)


def make_trimmer(
    runner: GPUModelRunner,
    mode: str,
    server: Server,
    lag: int,
    longest: int,
    tree_server: Server | None,
) -> LocalTrimmer:
    config = runner.vllm_config
    trimmer = PipelineTrimmer if config.parallel_config.pipeline_parallel_size > 1 else LocalTrimmer
    return trimmer(runner, mode, server, longest, lag, _has_random_drafts(config), tree_server)


def choose_lag(config: VllmConfig, device_type: str, backend: str | None = None) -> int:
    """How many steps may be unfinished when the next is planned: 0, or else those in flight.

    `backend` is the drafter's, if the worker has one.
    """
    settings, in_flight = settings_of(config), config.max_concurrent_batches - 1
    if _has_random_drafts(config):
        return max(in_flight, 1)
    if config.parallel_config.pipeline_parallel_size > 1:
        return 1  # the step that has just been launched
    if settings.async_trim != "auto":
        return 0 if settings.async_trim == "exact" else in_flight
    # Waiting is free where the host has the drafts anyway.
    backend = backend or choose_backend(settings.flags.backend, device_type)
    is_free = device_type == "cpu" or backend == "host"
    return 0 if is_free else in_flight


def _has_random_drafts(config: VllmConfig) -> bool:
    """Such drafts must not be seen by the plan that cuts them, or the samples would be biased."""
    is_joint = settings_of(config).head_steps > 0
    return is_joint and spec_of(config).draft_sample_method == "probabilistic"
