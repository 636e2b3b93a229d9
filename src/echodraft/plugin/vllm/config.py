"""What `"method": "echodraft"` means to vLLM. Every process of such a server loads this."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramGPUSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from echodraft.drafting.config import MAX_DRAFT_TOKENS, DraftConfig, check_integer
from echodraft.flags import Flags, read_flags, warn_of_unknown_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.memory import read_preload
from echodraft.plugin.releases import check_engine_version
from echodraft.plugin.vllm.draft_length import allocated_length, defer_default
from echodraft.plugin.vllm.hooks import (
    ARGUMENT_HOOKS,
    ENGINE_HOOKS,
    RUNNER_MODULE,
    WORKER_HOOKS,
    install_once,
)
from echodraft.plugin.vllm.request_hooks import CHAT_HOOKS
from echodraft.plugin.vllm.stream_hooks import STREAM_HOOKS
from echodraft.plugin.vllm.trimming import DECLINED, read_async_trim
from echodraft.tokenizer import TokenizerSource

logger = logging.getLogger("vllm.echodraft")

# Values of `rejection_sample_method`. The others are there to depart from the model's output.
LOSSLESS_METHODS = ("standard", "block")
# How the names begin of those fields of the speculative config that have an effect on our method.
_USED_OPTIONS = (
    *("method", "num_speculative_tokens", "speculator_options", "enable_adaptive_verification"),
    *("rejection_sample_method", "synthetic_", "fly_", "target_"),
    "prefill_skip_draft_verification",
)

# The `SpeculativeConfig` that the engine's arguments have just made.
_CONFIGURED: ContextVar[Any] = ContextVar("configured", default=None)


def tokenizer_of(model_config: Any) -> TokenizerSource:
    return TokenizerSource(
        model_config.tokenizer, model_config.tokenizer_revision, model_config.trust_remote_code
    )


def check_device() -> None:
    """Ascend's platform plugin has a model runner, backends and a sampler that we never ran."""
    if current_platform.device_type == "npu":
        raise StartupError(
            "echodraft does not support vLLM on Ascend NPUs, whose model runner and attention "
            "backends it has never been checked against. Serve with SGLang, where echodraft "
            "supports Ascend, or name one of vLLM's own speculative methods and leave "
            "ECHODRAFT_JOINT unset."
        )


def check_start(spec: Any, flags: Flags) -> None:
    """What can fail before the model loads, with or without a draft head."""
    check_device()
    if warning := check_engine_version("vllm", flags.check_version):
        logger.warning(warning)
    # The workers read the file too, but only once the model has loaded.
    read_preload(flags, lambda: tokenizer_of(spec.target_model_config))
    warn_of_unknown_flags()
    read_async_trim(spec.speculator_options)
    install_once(CHAT_HOOKS)
    install_once(STREAM_HOOKS)
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning(
            "echodraft: with VLLM_USE_RUST_FRONTEND=1 it drafts, but takes no prediction and "
            "publishes no metrics of its own"
        )


def note_explicit_options(original: Callable[..., Any], arguments: Any, *args: Any) -> Any:
    """Around the next method of `EngineArgs`, which alone knows what the command spelt out."""
    spec, given = _CONFIGURED.get(), arguments.speculative_config or {}
    _CONFIGURED.set(None)
    if spec:
        note_declined(spec, given)
        unused = (name for name in given if not name.startswith(_USED_OPTIONS))
        warn_of_ignored(name for name in unused if given[name] is not None)
    return original(arguments, *args)


def note_declined(spec: Any, given: Mapping[str, Any]) -> None:
    if "enable_adaptive_verification" in given and not spec.enable_adaptive_verification:
        spec.speculator_options = {**(spec.speculator_options or {}), DECLINED: True}


def warn_of_ignored(options: Iterable[str]) -> None:
    for name in options:
        hint = ". To keep a draft head, keep its method and set ECHODRAFT_JOINT=1"
        message = "echodraft: %r in the speculative config has no effect%s"
        logger.warning(message, name, hint if name in ("model", "subfolder") else "")


def install_engine_hooks() -> None:
    """The engine core and the workers get their configuration ready-made, and never call
    `configure`. They all make a `SpeculatorConfig` before they schedule a step."""
    install_once(ENGINE_HOOKS)
    if RUNNER_MODULE in sys.modules:
        install_once(WORKER_HOOKS)


def _fill_defaults(spec: Any) -> None:
    if spec.num_speculative_tokens is None:
        if spec.rejection_sample_method not in LOSSLESS_METHODS:
            # Their own options are given by draft position, and are checked against the length now.
            spec.num_speculative_tokens = DraftConfig.max_draft_tokens
        else:
            defer_default(spec)
    spec.model = spec.model or NgramGPUSpeculatorConfig.base_method


def _configure_stock(spec: Any) -> None:
    """With ECHODRAFT=0, the method becomes vLLM's own `ngram_gpu`, at the same draft length."""
    _fill_defaults(spec)
    spec.custom_method = spec.speculator_options = None
    spec.enable_adaptive_verification = False  # it has no confidences to give
    NgramGPUSpeculatorConfig.configure(spec)


class EchodraftConfig(SpeculatorConfig):
    # Some models list the methods that they work with, and to them ours is this one.
    base_method = NgramGPUSpeculatorConfig.base_method
    speculator_class = "echodraft.plugin.vllm.speculator.EchodraftSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    def __init__(self, spec_config: Any) -> None:
        super().__init__(spec_config)
        install_engine_hooks()

    @classmethod
    def configure(cls, spec: Any) -> None:
        flags = spec.echodraft_flags = read_flags()  # the attribute is pickled with the fields
        if not flags.enabled:
            _configure_stock(spec)
            return
        if flags.joint:
            raise StartupError(
                "ECHODRAFT_JOINT=1 needs a draft head, and the method echodraft has none. Unset "
                "the flag, or name the head's method (eagle, eagle3 or mtp) in its place."
            )
        check_start(spec, flags)
        install_once(ARGUMENT_HOOKS)
        _CONFIGURED.set(spec)
        if (given := spec.num_speculative_tokens) is not None:
            check_integer("num_speculative_tokens", given, 1, MAX_DRAFT_TOKENS)
        if (allocated := allocated_length(spec, flags)) is not None:
            spec.num_speculative_tokens = min(allocated, given or allocated)
        _fill_defaults(spec)
        super().configure(spec)
