"""The options that a server accepts, and that change nothing once echodraft drafts."""

from collections.abc import Iterator

from sglang.srt.arg_groups.fields.spec import Spec
from sglang.srt.arg_groups.model_override_base import ResolvingConfig, resolving_view
from sglang.srt.server_args import ServerArgs

from echodraft.flags import Flags
from echodraft.platforms import platform_of

# What our drafter, or the step that verifies its drafts, reads under NGRAM.
_USED = {
    *("speculative_algorithm", "speculative_num_draft_tokens", "speculative_attention_mode"),
    *("speculative_ngram_max_bfs_breadth", "speculative_ngram_external_corpus_path"),
    "speculative_ngram_external_corpus_max_tokens",
    "speculative_use_block_verification",  # which SGLang refuses
}
_NO_TRIE = "it sets up SGLang's own n-gram drafter, which does not run"
_REASONS = {
    "speculative_num_steps": "the draft's length is --speculative-num-draft-tokens, less one",
    "speculative_eagle_topk": "a draft branches where that is likely to pay",
    "speculative_ngram_external_sam_budget": "a corpus's tokens compete on their probabilities",
    "speculative_use_rejection_sampling": "its drafts are not sampled, and are verified exactly",
    "speculative_adaptive": "the planner chooses each step's length",
    "speculative_adaptive_config": "the planner chooses each step's length",
}
_LOSSY = "speculative_accept_threshold_single", "speculative_accept_threshold_acc"


def ignored_options(server_args: ServerArgs, flags: Flags) -> Iterator[tuple[str, str]]:
    """Each that the user has set, and why it has no effect."""
    config = resolving_view(server_args)
    if flags.drafter:
        yield from _engine_options(server_args, flags)
        yield from _longer_than_allowed(config, flags)
        return
    ours = {"ECHODRAFT_MAX_DRAFT": flags.max_draft, "ECHODRAFT_LIVE_FLAGS": flags.live_flags}
    for name, value in ours.items():
        if value is not None:
            yield name, "with ECHODRAFT_DRAFTER=0 SGLang's own drafter runs, at one width"


def _engine_options(server_args: ServerArgs, flags: Flags) -> Iterator[tuple[str, str]]:
    defaults = Spec()
    for name in Spec.__struct_fields__:
        if name.startswith("_") or getattr(server_args, name, None) == getattr(defaults, name):
            continue
        option, is_ngrams = f"--{name.replace('_', '-')}", name.startswith("speculative_ngram")
        if flags.joint:
            if is_ngrams:
                yield option, "it belongs to --speculative-algorithm NGRAM"
        elif name in _LOSSY:
            yield f"{option} wherever it verifies by itself", "its sampling is lossless"
        elif name not in _USED:
            other = "it belongs to a draft model or to another algorithm"
            yield option, _REASONS.get(name, _NO_TRIE if is_ngrams else other)


def _longer_than_allowed(config: ResolvingConfig, flags: Flags) -> Iterator[tuple[str, str]]:
    platform, width = platform_of(config.device), 1 + (flags.max_draft or 0)
    given = None if flags.joint else config.speculative_num_draft_tokens
    if given is not None and width > given:
        why = f"it can only lower the {given - 1} of --speculative-num-draft-tokens {given}"
        yield f"ECHODRAFT_MAX_DRAFT={flags.max_draft}", why
    elif platform.max_width and width > platform.max_width:
        why = f"{platform.name} verifies drafts of at most {platform.max_width - 1} tokens"
        yield f"ECHODRAFT_MAX_DRAFT={flags.max_draft}", why
