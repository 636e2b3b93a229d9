"""What the server tests send, and how they compare the answers."""

import functools

from tests.rigs.demo import prompt

SHARED = ("--sleep-on-idle",)
CONTEXT_LENGTH = 1536
STARTUP_DOCUMENT = "Quarterly maintenance of pump seven: drain, flush, reseal and log the pressure."

EDIT, PROSE, LIST = (prompt(name) for name in ("code-edit", "prose", "list"))
# Several continuations of "one, two," are plausible, so a tree branches.
COUNTING = "One, two, three, one, two, four, one, two, three, one, two, five, one,"
MIXED = (EDIT, PROSE, LIST, COUNTING)
TOKENS = 40


def ids(answers):
    return [answer["output_ids"] for answer in answers]


@functools.cache
def reference(plain, prompts=MIXED, max_new_tokens=TOKENS):
    return ids(plain.generate(list(prompts), max_new_tokens))


def assert_lossless(server, plain):
    """A mixed batch gives plain decoding's tokens, and drafts were accepted on the way."""
    answers = server.generate(list(MIXED), TOKENS)
    assert ids(answers) == reference(plain)
    assert sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in answers) > TOKENS
    return answers


def drafted(steps):
    """Every token that the recorded steps drafted."""
    return [token for step in steps for draft in step["drafts"] for token in draft]


def start_line(server):
    [line] = [line for line in server.log.splitlines() if "] echodraft" in line]
    return line
