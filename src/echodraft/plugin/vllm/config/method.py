"""What `"method": "echodraft"` means to vLLM. This is the core's half in the configuration."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from echodraft.drafting.config import MAX_DRAFT_TOKENS, DraftConfig, check_integer
from echodraft.flags import Flags, read_flags, warn_of_unknown_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.memory import read_preload
from echodraft.plugin.releases import check_engine_version, core_refusal, core_runs_alone
from echodraft.plugin.vllm import CORE_METHOD, METHOD, hooking, processes
from echodraft.plugin.vllm.wire import Settings, settings_of, spec_of
from echodraft.tokenizer import TokenizerSource

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig

logger = logging.getLogger("vllm.echodraft")  # under vLLM's, for its handler and level

# Values of `rejection_sample_method`. The others are there to depart from the model's output.
LOSSLESS_METHODS = ("standard", "block")
_ASYNC_TRIM_VALUES = ("auto", "exact", "lagged")
# The core cannot see the token budget, and every step verifies the whole draft.
_CORE_DRAFT_TOKENS = 4

# The settings that the engine's arguments have just made, for `options` to complete.
JUST_CONFIGURED: ContextVar[Settings | None] = ContextVar("configured", default=None)


class EchodraftConfig(SpeculatorConfig):
    # Some models list the methods that they work with, and to them ours is this one.
    base_method = "ngram_gpu"
    speculator_class = "echodraft.plugin.vllm.worker.speculator.EchodraftSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    @override
    def configure(cls, spec: SpeculativeConfig) -> None:
        flags = read_flags()
        spec.model = spec.model or cls.base_method
        if not flags.enabled:
            _configure_stock(spec, flags)
            return
        if flags.joint:
            raise StartupError(
                "ECHODRAFT_JOINT=1 needs a draft head, and the method echodraft has none. Unset "
                "the flag, or name the head's method (eagle, eagle3 or mtp) in its place."
            )
        if (given := spec.num_speculative_tokens) is not None:
            check_integer("num_speculative_tokens", given, 1, MAX_DRAFT_TOKENS)
        if flags.max_draft:
            spec.num_speculative_tokens = min(flags.max_draft, given or flags.max_draft)
        settings = start(spec, flags)
        if settings.has_hooks:
            JUST_CONFIGURED.set(settings)
        else:
            _configure_core(spec, settings)
        _fill_length(spec, settings)
        super().configure(spec)


class CoreConfig(EchodraftConfig):
    speculator_class = "echodraft.plugin.vllm.worker.core_alone.CoreSpeculator"

    @classmethod
    @override
    def configure(cls, spec: SpeculativeConfig) -> None:
        raise StartupError(f"name the method {METHOD}, which becomes {CORE_METHOD} where it must")


def start(spec: SpeculativeConfig, flags: Flags) -> Settings:
    """Check all that can fail before the model loads, and install this process's hooks."""
    check_device()
    if warning := check_engine_version("vllm", flags.check_version):
        logger.warning(warning)
    # The workers read the file too, but only once the model has loaded.
    read_preload(flags, lambda: tokenizer_of(spec.target_model_config))
    warn_of_unknown_flags()
    has_hooks = not core_runs_alone("vllm", flags.check_version)
    settings = Settings(flags, has_hooks, read_async_trim(spec.speculator_options))
    settings.attach_to(spec)
    if has_hooks:
        hooking.install(processes.DRAFT_LENGTH + processes.ARGUMENTS + processes.ENGINE, flags)
    return settings


def check_device() -> None:
    """Ascend's platform plugin has a model runner, backends and a sampler that we never ran."""
    if current_platform.device_type == "npu":
        raise StartupError(
            "echodraft does not support vLLM on Ascend NPUs, whose model runner and attention "
            "backends it has never been checked against. Serve with SGLang, where echodraft "
            "supports Ascend, or name one of vLLM's own speculative methods and leave "
            "ECHODRAFT_JOINT unset."
        )


def read_async_trim(options: dict[str, object] | None) -> str:
    """Check `speculator_options`, and return its one option."""
    options = options or {}
    if unknown := sorted(options.keys() - {"async_trim"}):
        raise ValueError(f"echodraft's speculator_options take only 'async_trim', got {unknown}")
    if (value := options.get("async_trim", "auto")) not in _ASYNC_TRIM_VALUES:
        values = ", ".join(_ASYNC_TRIM_VALUES)
        raise ValueError(f"async_trim must be one of {values}, got {value!r}")
    return str(value)


def tokenizer_of(model: ModelConfig) -> TokenizerSource:
    return TokenizerSource(model.tokenizer, model.tokenizer_revision, model.trust_remote_code)


def honours_seeds(config: VllmConfig) -> bool:
    """Whether a seeded request is to get the text that it gets with no speculation."""
    is_lossless = spec_of(config).rejection_sample_method in LOSSLESS_METHODS
    return is_lossless and settings_of(config).flags.sampling


def is_recurrent(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def _fill_length(spec: SpeculativeConfig, settings: Settings) -> None:
    if spec.num_speculative_tokens is not None:
        return
    if spec.rejection_sample_method not in LOSSLESS_METHODS:
        # Their own options are given by draft position, and are checked against the length now.
        spec.num_speculative_tokens = DraftConfig.max_draft_tokens
    elif core_runs_alone("vllm", settings.flags.check_version):
        spec.num_speculative_tokens = _CORE_DRAFT_TOKENS
    else:
        # `draft_length` sets the default once the scheduler is configured. No check refuses 1.
        spec.num_speculative_tokens, settings.has_default_length = 1, True


def _configure_core(spec: SpeculativeConfig, settings: Settings) -> None:
    if is_recurrent(spec.target_model_config):
        raise core_refusal("a model with recurrent layers, whose states speculation can corrupt")
    if spec.target_parallel_config.pipeline_parallel_size > 1:
        raise core_refusal("pipeline parallelism, since it cannot check every stage's backends")
    spec.custom_method = CORE_METHOD
    if settings.flags.max_draft == 0:  # every step verifies the full length, and 0 is refused
        spec.num_speculative_tokens = 1
    # No salt reaches the core, so a shared scope would mix the text of tenants.
    settings.flags = replace(settings.flags, share=False)


def _configure_stock(spec: SpeculativeConfig, flags: Flags) -> None:
    """With ECHODRAFT=0, the method becomes vLLM's own `ngram_gpu`, at the same draft length."""
    from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramGPUSpeculatorConfig

    settings = Settings(flags, has_hooks=False)
    settings.attach_to(spec)
    _fill_length(spec, settings)
    if settings.has_default_length:
        hooking.install(processes.DRAFT_LENGTH, Flags())
    spec.custom_method = spec.speculator_options = None
    spec.enable_adaptive_verification = False  # it has no confidences to give
    NgramGPUSpeculatorConfig.configure(spec)
