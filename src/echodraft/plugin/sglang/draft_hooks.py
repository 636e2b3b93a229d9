"""The hooks that feed and steer the drafter, let it work without waiting, and lift limits."""

from echodraft.plugin.hooks import Hook

_ALGORITHM = "sglang.srt.speculative.spec_info.SpeculativeAlgorithm"
_MANAGERS = "sglang.srt.managers"
_OVERLAP = f"{_MANAGERS}.overlap_utils"
_KV_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
_OURS = "echodraft.plugin.sglang"

# Applied as the plugin loads, since SGLang asks before it makes a worker.
CAPABILITY_HOOKS = tuple(
    Hook(
        target=f"{_ALGORITHM}.{question}",
        replacement=f"{_OURS}.limits:also_for_ngram",
        reason=reason,
        flag="ECHODRAFT_DRAFTER",
        retired_by="asking the worker, and not the algorithm's name",
    )
    for question, reason in {
        "supports_mixed_chunk": "NGRAM is refused with mixed chunked prefill",
        "supports_sampling_barrier": "with a grammar, NGRAM waits for a step to launch the next",
    }.items()
)

# Applied as the plugin loads, since a process that takes requests may not resolve arguments.
FRONT_END_HOOKS = (
    Hook(
        target="sglang.srt.runtime_context.publish",
        replacement=f"{_OURS}.selection:publish",
        reason="no other step tells a process that it will take requests, and for which algorithm",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a prediction field on chat requests",
    ),
)

# Applied there, if we draft.
PREDICTION_HOOKS = (
    Hook(
        target="sglang.srt.sampling.sampling_params.SamplingParams.for_sample",
        replacement=f"{_OURS}.scope:mark_choices",
        reason="the scheduler is not told which requests are the choices of one",
        flag="ECHODRAFT_DRAFTER",
        retired_by="the parent's id as a field of a tokenized request",
    ),
    Hook(
        target="sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat.handle_request",
        replacement=f"{_OURS}.predictions:take_from_chat",
        reason="the chat route drops a request's prediction",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a prediction field on chat requests",
    ),
    Hook(
        target=f"{_MANAGERS}.tokenizer_manager.TokenizerManager.generate_request",
        replacement=f"{_OURS}.predictions:generate_request",
        reason="a prediction has to be checked, and to reach the scheduler as tokens",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a prediction field on chat requests",
    ),
    Hook(
        target="sglang.srt.entrypoints.http_server.serve_generate_request",
        replacement=f"{_OURS}.predictions:check_before_stream",
        reason="a stream of /generate sends its status before the request is checked",
        flag="ECHODRAFT_DRAFTER",
        retired_by="starting a stream's generator before its response, as the OpenAI routes do",
    ),
    Hook(
        target=f"{_MANAGERS}.tokenizer_manager.TokenizerManager._validate_token_indices_to_pool",
        replacement=f"{_OURS}.prefill_only:refuse_scoring_with_a_head",
        reason="with a draft head, the positions at which a prompt is to be scored are ignored",
        flag="ECHODRAFT_DRAFTER",
        retired_by="returning hidden states from a prefill that scores at positions",
    ),
    Hook(
        target="sglang.srt.observability.request_logger._redact_field",
        replacement=f"{_OURS}.predictions:redact",
        reason="a request log that is set to withhold the prompt would have the prediction",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a prediction field on chat requests",
    ),
)

# Under NGRAM, applied in the scheduler as it makes the worker.
RELAY_HOOKS = (
    Hook(
        target=f"{_OVERLAP}.FutureMap.resolve_seq_lens_cpu",
        replacement=f"{_OURS}.relay:resolve_lengths",
        reason="the host waits for a step's lengths even if it can have committed only one token",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting on the host through steps that verify no draft",
    ),
    Hook(
        target=f"{_OVERLAP}.FutureMap._stash",
        replacement=f"{_OURS}.relay:stash_last_tokens",
        reason="NGRAM's relay leaves out the last token, which a mixed step reads",
        flag="ECHODRAFT_DRAFTER",
        retired_by="relaying NGRAM's bonus token as EAGLE's is",
    ),
    Hook(
        target="sglang.srt.speculative.ngram_disaggregation.build_ngram_disagg_draft_input",
        replacement=f"{_OURS}.relay:relay_first_tokens",
        reason="the token that a prefill server sampled stays on the host",
        flag="ECHODRAFT_DRAFTER",
        retired_by="relaying NGRAM's bonus token as EAGLE's is",
    ),
    Hook(
        target=f"{_OVERLAP}.decide_needs_cpu_seq_lens",
        replacement=f"{_OURS}.relay:decide_as_for_eagle",
        reason="NGRAM brings every step's lengths to the host, whether or not a backend needs them",
        flag="ECHODRAFT_DRAFTER",
        retired_by="asking the worker, and not the algorithm's name",
    ),
)

# With either of our workers.
DRAFT_HOOKS = (
    Hook(
        target=f"{_KV_CONFIGURATOR}._profile_available_bytes",
        replacement=f"{_OURS}.history_budget:leave_room",
        reason="the KV cache takes the memory that the Triton drafter needs",
        flag="ECHODRAFT_DRAFTER",
        retired_by="asking a speculative worker what it will allocate",
    ),
    Hook(
        target=f"{_KV_CONFIGURATOR}.resolve_max_num_reqs",
        replacement=f"{_OURS}.history_budget:cap_requests",
        reason="the default number of requests ignores what each takes in the Triton drafter",
        flag="ECHODRAFT_DRAFTER",
        retired_by="asking a speculative worker what it will allocate",
    ),
    *(
        Hook(
            target=f"{_MANAGERS}.scheduler_components.weight_updater"
            f".SchedulerWeightUpdaterManager.{method}",
            replacement=f"{_OURS}.flushes:keeping_the_memory",
            reason="the cache flush that comes with new weights would clear the drafter's memory",
            flag="ECHODRAFT_DRAFTER",
            retired_by="telling a worker why its cache is flushed",
        )
        for method in ("flush_cache_after_weight_update", "release_memory_occupation")
    ),
)

# Likewise, with ECHODRAFT_LIVE_FLAGS.
LIVE_HOOKS = tuple(
    Hook(
        target=f"{_MANAGERS}.scheduler.Scheduler.{method}",
        replacement=f"{_OURS}.live_limits:{replacement}",
        reason="the live flags must reach all ranks between the same two steps",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a way for a plugin to add to the scheduler's inputs",
    )
    for method, replacement in (
        ("_poll_timeout_aborts", "send"),
        ("process_input_requests", "receive"),
    )
)
