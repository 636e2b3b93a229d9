"""Tell the model's text from an object that a logger wrote down with Python's `str` or `repr`.

The wrapping is the same in every record, so it would be drafted without fail.
"""

import re

from echodraft.tools.logs.report import Report

_SDK_CLASS = (
    r"(?=[A-Z])\w{0,40}(?:Block|Message|Completion|Response|Output|OutputText|Choices?|Chunk"
    r"|Generation|Result|Candidate|Content|Part|ToolCall|ReasoningItem)"
)
_OBJECT = re.compile(
    rf"""\s*[\[(]*(
        {_SDK_CLASS}\(\s*\w+=.*\)[\])]*\s*$
        |(id|content|role|text)=['"\[].*\ (additional_kwargs|choices|content|role|type|model)=
        |<[\w.]+\ (object\ (\S+\ )?at\ 0x\w+|\[\d{{3}}[\w ]*\])>\]?\s*$  # <Response [200]>
        |object\ Object\]  # JavaScript's
        |b'.*'\s*$
    )""",
    re.DOTALL | re.VERBOSE,
)
_DICT = re.compile(r"\s*[\[(]*\{'[^'\n]*': ")
_ANSWER_KEY = re.compile(
    r"[{ ]'(content|text|generated_text|choices|message|messages|parts|response|output)': "
)
_LIST = re.compile(r"\s*[\[(]'.*',?[\])]\s*$", re.DOTALL)
_MESSAGES = re.compile(
    r"""\s*(
        \[\s*\{\s*['"](role|content|from)['"]:
        |\[(System|Human|Chat)Message\(
        |\[\('(system|human|user)',
        |\{'(messages|model)':.*'role':
    )""",
    re.DOTALL | re.VERBOSE,
)


def holds_messages(prompt: str) -> bool:
    """For a prompt that is not valid JSON."""
    return bool(_MESSAGES.match(prompt))


def check_is_no_object(answer: str) -> None:
    if _OBJECT.match(answer):
        raise _printed_object(answer)


def check_answer(answer: str, is_body: bool, report: Report) -> None:
    """A model may write a dict too, so one passes in a field that is meant for the model's text."""
    check_is_no_object(answer)
    is_dict = _DICT.match(answer)
    if is_dict and (is_body or _ANSWER_KEY.search(answer)):
        raise _printed_object(answer)
    if is_dict or _LIST.match(answer):
        report.count("Answers that look like a Python dict or list, taken as the model's own text")


def _printed_object(answer: str) -> ValueError:
    return ValueError(
        f"the answer is a printed object, and not text or JSON: {answer!r:.60}. Log the text "
        "itself, or the response as JSON"
    )
