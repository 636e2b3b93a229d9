"""What ECHODRAFT_JOINT=1 makes of a draft head's configuration.

vLLM first reads the command as it always does. Then the method becomes ours, the length that it
gave becomes `head_steps`, and `num_speculative_tokens`, by which vLLM sizes every buffer, graph and
recurrent state of the target, becomes the length of the whole draft.
"""

from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode.eagle.config import (
    Eagle3SpeculatorConfig,
    EagleSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.gemma4.config import Gemma4MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from echodraft.drafting.config import MAX_DRAFT_TOKENS, check_integer
from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError, hook
from echodraft.plugin.vllm import JOINT_METHODS
from echodraft.plugin.vllm.config import method
from echodraft.plugin.vllm.config.options import note_options
from echodraft.plugin.vllm.wire import find_settings

_SPECULATORS = "echodraft.plugin.vllm.worker.joint_speculator"
_NGRAM_OPTIONS = "prompt_lookup_", "suffix_decoding_"


class _Joint(SpeculatorConfig):
    # The merge would put tokens without the mark into a watermarked draft.
    supports_watermarking = False

    @classmethod
    @override
    def configure(cls, spec: SpeculativeConfig) -> None:
        raise StartupError(f"name the method {spec.method}, and set ECHODRAFT_JOINT=1")

    @property
    @override
    def num_lookahead_tokens(self) -> int:
        """Only the head's own steps write KV past the rows that are verified."""
        settings = find_settings(self.spec_config)
        assert settings is not None
        return settings.head_steps


class JointEagleConfig(_Joint, EagleSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointEagleSpeculator"


class JointEagle3Config(_Joint, Eagle3SpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointEagleSpeculator"


class JointMTPConfig(_Joint, MTPSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointMTPSpeculator"


class JointGemma4Config(_Joint, Gemma4MTPSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointGemma4Speculator"


# By that very class: a subclass, or a plugin's method, may draft in any way.
_METHODS = {globals()[config].__bases__[1]: name for name, config in JOINT_METHODS.items()}


@hook(
    "vllm.engine.arg_utils.EngineArgs.create_speculative_config",
    flag="ECHODRAFT_JOINT",
    retired_by="a second method in the speculative config",
)
def join_head(
    original: Callable[..., SpeculativeConfig], arguments: EngineArgs, *args: Any, **kwargs: Any
) -> SpeculativeConfig:
    """A plugin cannot add to a built-in speculative method."""
    flags = read_flags()
    if not flags.joint:
        return original(arguments, *args, **kwargs)
    # The head's method would refuse our options.
    given = arguments.speculative_config or {}
    if (options := given.get("speculator_options")) is not None:
        arguments.speculative_config = given | {"speculator_options": None}
    spec = original(arguments, *args, **kwargs)
    given = arguments.speculative_config or {}
    if options is not None:
        given["speculator_options"] = options
    if cause := next(_refusals(spec, arguments, options), None):
        raise StartupError(
            f"ECHODRAFT_JOINT=1 {cause}. Unset the flag to run the command as it is."
        )

    spec.speculator_options = options
    settings = method.start(spec, flags)
    note_options(settings, given, (name for name in given if name.startswith(_NGRAM_OPTIONS)))
    steps = check_integer(
        "num_speculative_tokens", spec.num_speculative_tokens, 1, MAX_DRAFT_TOKENS
    )
    spec.custom_method = _METHODS[type(spec.speculator_config)]
    spec.num_speculative_tokens = flags.max_draft or steps
    settings.head_steps = min(steps, spec.num_speculative_tokens)
    settings.has_default_length = not flags.max_draft
    return spec


@hook(
    "vllm.config.speculative.SpeculativeConfig.use_multi_module_mtp",
    flag="ECHODRAFT_JOINT",
    retired_by="a second method in the speculative config",
)
def keep_one_mtp_module(original: Callable[..., bool], spec: SpeculativeConfig) -> bool:
    """vLLM takes an MTP head to use a module for each token of the whole draft, and would leave
    such a head uncompiled."""
    return spec.custom_method not in JOINT_METHODS and original(spec)


def _refusals(
    spec: SpeculativeConfig | None, arguments: EngineArgs, options: dict[str, object] | None
) -> Iterator[str]:
    needs = "needs an EAGLE, EAGLE3 or MTP head"
    if spec is None:
        yield f"{needs}, and the command has no speculative config"
        return
    if spec.method == "mtp" and spec.draft_model_config.hf_config.model_type == "inkling_mtp":
        yield "cannot use Inkling's head, which loads a module for each token of the whole draft"
    if spec.use_multi_module_mtp():
        yield (
            "cannot use several MTP modules: each keeps KV of the tokens that the one before it "
            "drafted, which ours would replace. With num_speculative_tokens=1 it uses the first"
        )
    if type(spec.speculator_config) not in _METHODS:
        yield f"{needs}, and the method is {spec.custom_method or spec.method!r}"
    if spec.rejection_sample_method not in method.LOSSLESS_METHODS:
        yield (
            f"is lossless, and rejection_sample_method={spec.rejection_sample_method!r} would "
            "accept copies that the model did not choose"
        )
    if spec.draft_sample_method == "probabilistic" and method.read_async_trim(options) == "exact":
        yield "would bias the samples of probabilistic drafts with async_trim='exact'"
    if spec.uses_dynamic_speculative_decoding():
        yield (
            "sets each step's lengths by the load, so it cannot follow "
            "num_speculative_tokens_per_batch_size"
        )
    if spec.target_parallel_config.prefill_context_parallel_size > 1:
        yield "cannot share merged drafts between the ranks of --prefill-context-parallel-size"
    if getattr(arguments, "watermark_config", None):
        yield "cannot watermark the tokens that it copies, as --watermark-config asks"
