"""What the server tests send, and how they compare the answers."""

import functools
import json

from examples.workloads import prompt
from tests.rigs.sampling import COIN_FLIPS, MAX_SCORE, worst_score

SHARED = ("--sleep-on-idle",)
# With a fixed token cost, the widths do not depend on how busy the machine is.
STEADY = {"ECHODRAFT_TOKEN_COST": "0.1"}
CONTEXT_LENGTH = 1536
STARTUP_DOCUMENT = "Quarterly maintenance of pump seven: drain, flush, reseal and log the pressure."

EDIT, PROSE, LIST = (prompt(name) for name in ("code-edit", "prose", "list"))
# Several continuations of "one, two," are plausible, so a tree branches.
COUNTING = "One, two, three, one, two, four, one, two, three, one, two, five, one,"
MIXED = (EDIT, PROSE, LIST, COUNTING)
TOKENS = 40
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"name": {"enum": ["Cyrus", "Dana"]}, "active": {"type": "boolean"}},
        "required": ["name", "active"],
        "additionalProperties": False,
    }
)


def ids(answers):
    return [answer["output_ids"] for answer in answers]


@functools.cache
def reference(plain, prompts=MIXED, max_new_tokens=TOKENS):
    return ids(plain.generate(list(prompts), max_new_tokens))


def assert_lossless(server, plain):
    """A mixed batch gives plain decoding's tokens, and drafts were accepted on the way."""
    answers = server.generate(list(MIXED), TOKENS)
    assert ids(answers) == reference(plain)
    assert sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in answers) > 10
    return answers


def drafted(steps):
    """Every token that the recorded steps drafted."""
    return [token for step in steps for draft in step["drafts"] for token in draft]


def start_line(server):
    [line] = [
        line for line in server.log.splitlines() if "] echodraft" in line and "active" in line
    ]
    return line


def sampling_score(server, requests=32, tokens=9, temperature=1.2, top_k=6):
    """`worst_score` of seeded samples, and how many of their drafts were accepted and rejected."""
    shared = {
        "temperature": temperature,
        "top_k": top_k,
        "max_new_tokens": tokens,
        "ignore_eos": True,
    }
    params = [{**shared, "sampling_seed": seed} for seed in range(requests)]
    answers = server.call("/generate", {"text": [COIN_FLIPS] * requests, "sampling_params": params})
    accepted, proposed = (
        sum(answer["meta_info"][f"spec_num_{kind}_drafts"] for answer in answers)
        for kind in ("correct", "proposed")
    )
    return worst_score(ids(answers), temperature, top_k), accepted, proposed - accepted


def assert_samples_follow_the_model(server):
    score, accepted, rejected = sampling_score(server)
    assert min(accepted, rejected) > 20
    assert score < MAX_SCORE
