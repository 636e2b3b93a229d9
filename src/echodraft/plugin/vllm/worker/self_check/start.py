"""Check a worker's steps, obey the verdict, and warm the kernels of the shapes that are left."""

import logging

from vllm import envs
from vllm.v1.worker.worker_base import WorkerBase

from echodraft.plugin.self_check import check
from echodraft.plugin.self_check.verdict import Shapes
from echodraft.plugin.vllm.config.method import LOSSLESS_METHODS
from echodraft.plugin.vllm.wire import settings_of, spec_of
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.self_check.answers import fill_base
from echodraft.plugin.vllm.worker.self_check.driver import WorkerDriver
from echodraft.plugin.vllm.worker.self_check.narrowed import narrow
from echodraft.plugin.vllm.worker.self_check.warm_up import warm_up
from echodraft.plugin.vllm.worker.trimming.local import LocalTrimmer
from echodraft.policy.shape import Shape

logger = logging.getLogger("vllm.echodraft")


def check_and_warm_up(worker: WorkerBase, runner: EchodraftRunner) -> None:
    """All ranks call it, once the KV cache has its final size and before any request."""
    config, obstacle = runner.vllm_config, _obstacle(runner)
    if settings_of(config).flags.self_check:
        _check(worker, runner, obstacle)
    if config.kernel_config.enable_jit_warmup and obstacle is None:
        warm_up(WorkerDriver(worker, runner), _shapes(runner))
    flags, widths = settings_of(config).flags, runner.trimmer.widths
    stays_paused = flags.max_draft == 0 and not flags.live_flags
    drafts = runner.decode_query_len > 1 and widths != (1,) and not stays_paused
    if flags.recycle and flags.warm_up and drafts:
        obstacle = obstacle or _obstacle_to_answers(runner)
        driver = None if obstacle else WorkerDriver(worker, runner)
        _log(runner, logging.INFO, fill_base(driver, runner, obstacle))


def _check(worker: WorkerBase, runner: EchodraftRunner, obstacle: str | None) -> None:
    if obstacle is not None:
        _log(runner, logging.INFO, f"the self-check is skipped, because {obstacle}")
        return
    driver, shapes = WorkerDriver(worker, runner, also_host_lengths=True), _shapes(runner)
    with driver.in_control():
        verdict = runner.verdict = check.run(driver, shapes)
    if verdict.faults:
        narrow(runner, verdict)
    _log(runner, logging.WARNING if verdict.faults else logging.INFO, verdict.summary())


def _obstacle(runner: EchodraftRunner) -> str | None:
    """Why this worker cannot run made-up requests with drafts, or has no need to."""
    config = runner.vllm_config
    if config.is_mm_encoder_only or runner.is_pooling_model:
        return "this instance generates no tokens"
    if (method := spec_of(config).rejection_sample_method) not in LOSSLESS_METHODS:
        return f"the rejection_sample_method {method} is not meant to be lossless"
    if runner.decode_query_len == 1:
        return "this instance verifies no drafts"
    if not runner.kv_cache_config.kv_cache_groups:
        return "the model has no KV cache"
    if runner.is_encoder_decoder:
        return "it has no input for the model's encoder"
    if config.attention_config.hisparse_config is not None:
        return "HiSparse moves KV through a connector, which must not see made-up requests"
    if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
        return "this rank joins others that are serving, and have run it"
    return None


def _obstacle_to_answers(runner: EchodraftRunner) -> str | None:
    config = runner.vllm_config
    if config.model_config.skip_tokenizer_init:
        return "the server has no tokenizer"
    if config.load_config.load_format == "dummy":
        return "the model's weights are dummies"
    if runner.use_pp or runner.dp_size > 1:
        return "its stages or data-parallel ranks do not see each other's tokens"
    if runner.speculator is None or runner.speculator.top_k is None:
        return "it recycles no logits"
    if runner.adaptive_verification is not None:
        return "vLLM's adaptive verification sets the drafts' lengths"
    return None


def _shapes(runner: EchodraftRunner) -> Shapes:
    if isinstance(trimmer := runner.trimmer, LocalTrimmer):
        server = trimmer.server
        widths = tuple(width for width in server.widths if width > 1)
        ragged = server.shape >= Shape.RAGGED
        trees = trimmer.tree_server
        ends = tuple(sorted({trees.widths[1], trees.widths[-1]})) if trees else ()
        return Shapes(widths, ragged, bool(trees), server.drafts_beside_prefill, ends)
    # The scheduler's width may follow the batch size, or else it is always the full one.
    scheduled = runner.vllm_config.get_decode_cudagraph_query_lens(runner.decode_query_len)
    widths = tuple(sorted(width for width in scheduled if width > 1))
    return Shapes(widths, ragged=runner.adaptive_verification is not None, beside_prefill=True)


def _log(runner: EchodraftRunner, level: int, message: str) -> None:
    if runner.is_last_pp_rank:  # which also logs the start-up line
        logger.log(level, "echodraft: %s", message)
