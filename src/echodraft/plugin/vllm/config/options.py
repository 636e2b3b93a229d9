"""Read what a command spells out in its speculative config, and warn of what has no effect."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from echodraft.plugin.hooks import hook
from echodraft.plugin.vllm.config.method import JUST_CONFIGURED
from echodraft.plugin.vllm.wire import Settings

logger = logging.getLogger("vllm.echodraft")

# How the names begin of those fields of the speculative config that have an effect on our method.
_USED_OPTIONS = (
    *("method", "num_speculative_tokens", "speculator_options", "enable_adaptive_verification"),
    *("rejection_sample_method", "synthetic_", "fly_", "target_"),
    "prefill_skip_draft_verification",
)


@hook(
    "vllm.engine.arg_utils.EngineArgs.create_diffusion_config",
    retired_by="None as the default of enable_adaptive_verification",
)
def read_explicit_options(original: Callable[..., Any], arguments: EngineArgs) -> Any:
    """A speculator cannot tell `enable_adaptive_verification: false` from the default.

    Only `EngineArgs` knows. The target is the method that it calls next after our `configure`.
    """
    settings, given = JUST_CONFIGURED.get(), arguments.speculative_config or {}
    JUST_CONFIGURED.set(None)
    if settings:
        unused = (name for name in given if not name.startswith(_USED_OPTIONS))
        note_options(settings, given, ignored=(name for name in unused if given[name] is not None))
    return original(arguments)


def note_options(settings: Settings, given: Mapping[str, Any], ignored: Iterable[str]) -> None:
    # Where the flag is true, vLLM trims by itself. So only its presence matters here.
    settings.declines_device_lengths = "enable_adaptive_verification" in given
    for name in ignored:
        hint = ". To keep a draft head, keep its method and set ECHODRAFT_JOINT=1"
        message = "echodraft: %r in the speculative config has no effect%s"
        logger.warning(message, name, hint if name in ("model", "subfolder") else "")
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning(
            "echodraft: with VLLM_USE_RUST_FRONTEND=1 it drafts, but takes no prediction and "
            "publishes no metrics of its own"
        )
