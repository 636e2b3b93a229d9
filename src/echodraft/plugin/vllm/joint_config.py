"""What ECHODRAFT_JOINT=1 makes of a draft head's configuration.

vLLM first reads the command as it always does. Then the method becomes ours, the length that it
gave becomes `head_steps`, and `num_speculative_tokens`, by which vLLM sizes every buffer, graph and
recurrent state of the target, becomes the length of the whole draft.
"""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.worker.gpu.spec_decode.eagle.config import (
    Eagle3SpeculatorConfig,
    EagleSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.gemma4.config import Gemma4MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

from echodraft.drafting.config import MAX_DRAFT_TOKENS, check_integer
from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.vllm import JOINT_METHODS, config
from echodraft.plugin.vllm.draft_length import allocated_length, defer_default
from echodraft.plugin.vllm.trimming import read_async_trim

_SPECULATORS = "echodraft.plugin.vllm.joint_speculator"
_NGRAM_OPTIONS = "prompt_lookup_", "suffix_decoding_"


class _Joint:
    spec_config: Any
    # The merge would put tokens without the mark into a watermarked draft.
    supports_watermarking = False

    def __init__(self, spec_config: Any) -> None:
        self.spec_config = spec_config
        config.install_engine_hooks()

    @classmethod
    def configure(cls, spec: Any) -> None:
        raise StartupError(f"name the method {spec.method}, and set ECHODRAFT_JOINT=1")

    @property
    def num_lookahead_tokens(self) -> int:
        """Only the head's own steps write KV past the rows that are verified."""
        return int(self.spec_config.head_steps)


class JointEagleConfig(_Joint, EagleSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointEagleSpeculator"


class JointEagle3Config(_Joint, Eagle3SpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointEagleSpeculator"


class JointMTPConfig(_Joint, MTPSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointMTPSpeculator"


class JointGemma4Config(_Joint, Gemma4MTPSpeculatorConfig):
    speculator_class = f"{_SPECULATORS}.JointGemma4Speculator"


# By that very class: a subclass, or a plugin's method, may draft in any way.
_METHODS = {globals()[name].__bases__[1]: method for method, name in JOINT_METHODS.items()}


def join_head(original: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `EngineArgs.create_speculative_config`."""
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

    spec.speculator_options, spec.echodraft_flags = options, flags
    config.check_start(spec, flags)
    config.note_declined(spec, given)
    config.warn_of_ignored(name for name in given if name.startswith(_NGRAM_OPTIONS))
    steps = check_integer(
        "num_speculative_tokens", spec.num_speculative_tokens, 1, MAX_DRAFT_TOKENS
    )
    length = allocated_length(spec, flags)
    spec.custom_method = _METHODS[type(spec.speculator_config)]
    spec.head_steps = min(steps, length or steps)  # the attribute is pickled with the fields
    if length is None:
        defer_default(spec)
    else:
        spec.num_speculative_tokens = length
    return spec


def use_multi_module_mtp(original: Callable[..., bool], spec: Any) -> bool:
    """Around a test of `num_speculative_tokens`, by which a head would go uncompiled."""
    return spec.custom_method not in JOINT_METHODS and original(spec)


def _refusals(spec: Any, arguments: Any, options: Any) -> Iterator[str]:
    needs = "needs an EAGLE, EAGLE3 or MTP head"
    if spec is None:
        yield f"{needs}, and the command has no speculative config"
    if spec.method == "mtp" and spec.draft_model_config.hf_config.model_type == "inkling_mtp":
        yield "cannot use Inkling's head, which loads a module for each token of the whole draft"
    if spec.use_multi_module_mtp():
        yield (
            "cannot use several MTP modules: each keeps KV of the tokens that the one before it "
            "drafted, which ours would replace. With num_speculative_tokens=1 it uses the first"
        )
    if type(spec.speculator_config) not in _METHODS:
        yield f"{needs}, and the method is {spec.custom_method or spec.method!r}"
    if spec.rejection_sample_method not in config.LOSSLESS_METHODS:
        yield (
            f"is lossless, and rejection_sample_method={spec.rejection_sample_method!r} would "
            "accept copies that the model did not choose"
        )
    if spec.draft_sample_method == "probabilistic" and read_async_trim(options) == "exact":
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
