"""Answers in the format of each tool and reasoning parser.

The tables go by the parsers' names in either engine's registry.
"""

from string import Template

SENTENCE = "Let me look at the skies of Zürich and 東京 🌦 for you."
THOUGHT = "They ask for the weather, so I need a café's view of 東京."
CALLS = ("get_weather", "São Paulo 🌦"), ("get_time", "Oslo")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
END, SKIPPED = "<|im_end|>", "<|pad|>"

_ARGUMENTS = '{"city": "$city"}'
_JSON = f'{{"name": "$name", "arguments": {_ARGUMENTS}}}'
_PYTHON = '$name(city="$city")'
_FUNCTION = "<function=$name>\n<parameter=city>\n$city\n</parameter>\n</function>"
_PAIR = "<arg_key>city</arg_key><arg_value>$city</arg_value>"


def _invoke(prefix="", attribute=""):
    parameter = f'<{prefix}parameter name="city"{attribute}>$city</{prefix}parameter>'
    return f'<{prefix}invoke name="$name">\n{parameter}\n</{prefix}invoke>'


def _block(tag, call):
    """One element around all calls."""
    return f"<{tag}>\n", call, "\n", f"\n</{tag}>"


def _each(tag, call):
    """An element around each call."""
    return "", f"<{tag}>{call}</{tag}>", "\n", ""


def _markup(namespace, block):
    return _block(namespace + block, _invoke(namespace, ' string="true"'))


def _by_name(formats):
    return {name: form for names, form in formats.items() for name in names.split()}


def _with_wide_bars(form):
    """Several formats use the full-width bar, which is written here as `!`."""
    return tuple(part.replace("!", "\N{FULLWIDTH VERTICAL LINE}") for part in form)


_MINIMAX = "]<]minimax[>["
_PLAMO = "<|plamo:{}:plamo|>".format
# What opens the calls, one call, what stands between two, and what closes them.
_TOOL_FORMATS = {
    "hermes qwen qwen3_json trinity granite4 ripple ernie45": _each("tool_call", f"\n{_JSON}\n"),
    "longcat": _each("longcat_tool_call", f"\n{_JSON}\n"),
    "qwen3_coder qwen3_xml qwen4 nanbeige step3p5 step5 granite_toolcall_parser": _each(
        "tool_call", f"\n{_FUNCTION}\n"
    ),
    "mimo": _each(
        "tool_call", "\n<function=$name>\n<parameter=city>$city</parameter>\n</function>\n"
    ),
    "seed_oss": _each("seed:tool_call", f"\n{_FUNCTION}\n"),
    "zaya zaya_xml zyphra_xml": _each("zyphra_tool_call", f"\n{_FUNCTION}\n"),
    "glm45 glm47 flint ling3 spark25": _each("tool_call", f"$name{_PAIR}"),
    "glm poolside_v1": _each("tool_call", f"$name\n{_PAIR}\n"),
    "iquest_q1": _each("iquest_tool_call", f"$name{_PAIR}"),
    "xing4_0": _each("tool_call", "$name" + _PAIR.replace("arg_", "param_")),
    "hunyuan hy_v3": _block("tool_calls", f"<tool_call>$name<tool_sep>\n{_PAIR}\n</tool_call>"),
    "hy_v4": _block("tool_calls", f"<tool_call>$name{_PAIR}</tool_call>"),
    "hunyuan_a13b": ("<tool_calls>[", _JSON, ", ", "]</tool_calls>"),
    "k2_horizon": _block(
        "ifm|tool_calls",
        f"<ifm|tool_call>$name\n{_PAIR.replace('arg_', 'ifm|arg_')}</ifm|tool_call>",
    ),
    "dots": _block("dots_function_call", _invoke()),
    "ernie55": _block("ernie:tool_call", _invoke()),
    "minimax_m2 minimax-m2": _block("minimax:tool_call", _invoke()),
    "minimax_m3 minimax-m3": tuple(
        part.replace("<", f"{_MINIMAX}<")
        for part in _block("tool_call", '<invoke name="$name"><city>$city</city></invoke>')
    ),
    "deepseek_v3 deepseekv3": (
        "<!tool▁calls▁begin!>",
        f"<!tool▁call▁begin!>function<!tool▁sep!>$name\n```json\n{_ARGUMENTS}\n```<!tool▁call▁end!>",
        "\n",
        "<!tool▁calls▁end!>",
    ),
    "deepseek_v31 deepseekv31": (
        "<!tool▁calls▁begin!>",
        f"<!tool▁call▁begin!>$name<!tool▁sep!>{_ARGUMENTS}<!tool▁call▁end!>",
        "",
        "<!tool▁calls▁end!>",
    ),
    "deepseek_v32 deepseekv32": _markup("!DSML!", "function_calls"),
    "deepseek_v4 deepseekv4": _markup("!DSML!", "tool_calls"),
    "deepseek_v41 deepseekv41": _markup("!DSML! ", "calls"),
    "gigachat35 gigachat4": _markup("!GCML!", "tool_calls"),
    "gigachat3": ("<|function_call|>", _JSON, "", ""),
    "step3": (
        "<!tool_calls_begin!>",
        f"<!tool_call_begin!>function<!tool_sep!>{_invoke('steptml:')}<!tool_call_end!>",
        "\n",
        "<!tool_calls_end!>",
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$index"
        f"<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "kimi_k3": (
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$index"<|sep|><|open|>argument key="city" type="string"'
        "<|sep|>$city<|close|>argument<|sep|><|close|>call<|sep|>",
        "",
        "<|close|>tools<|sep|>",
    ),
    "apertus apertus2509": (
        *("<|tools_prefix|>[", f'{{"$name": {_ARGUMENTS}}}', ", ", "]<|tools_suffix|>"),
    ),
    "cohere_command3 cohere_command4": (
        "<|START_ACTION|>[",
        f'{{"tool_call_id": "$index", "tool_name": "$name", "parameters": {_ARGUMENTS}}}',
        ", ",
        "]<|END_ACTION|>",
    ),
    "ergo": ("", f"<ctrl3>{_JSON}<ctrl4>", "", ""),
    "gemma4": ("", '<|tool_call>call:$name{city:<|"|>$city<|"|>}<tool_call|>', "", ""),
    "functiongemma": (
        *("", "<start_function_call>call:$name{city:<escape>$city<escape>}<end_function_call>"),
        *("", ""),
    ),
    "granite": ("<|tool_call|>[", _JSON, ", ", "]"),
    "granite-20b-fc": ("", f"<function_call> {_JSON}", "\n", ""),
    "inkling inkling2": (
        "",
        "<|message_model|><|content_invoke_tool_json|>"
        f'{{"name": "$name", "args": {_ARGUMENTS}}}<|end_message|>',
        *("", ""),
    ),
    "internlm": (
        "",
        f'<|action_start|><|plugin|>{{"name": "$name", "parameters": {_ARGUMENTS}}}<|action_end|>',
        *("", ""),
    ),
    "interns1": ("", f"<|action_start|> <|plugin|>\n{_JSON}<|action_end|>", "", ""),
    "lfm2": ("<|tool_call_start|>[", _PYTHON, ", ", "]<|tool_call_end|>"),
    "pythonic llama4_pythonic": ("[", _PYTHON, ", ", "]"),
    "olmo3": ("<function_calls>", _PYTHON, "\n", "</function_calls>"),
    "llama3 llama3_json llama4_json": ("<|python_tag|>", _JSON, "; ", ""),
    "minicpm5": ("", '<function name="$name"><param name="city">$city</param></function>', "", ""),
    "mistral": ("[TOOL_CALLS] [", _JSON, ", ", "]"),
    "xlam": ("[", _JSON, ", ", "]"),
    "phi4_mini_json": ("functools[", _JSON, ", ", "]"),
    "plamo3": (
        _PLAMO("begin_tool_requests"),
        f"{_PLAMO('begin_tool_request')}{_PLAMO('begin_tool_name')}$name{_PLAMO('end_tool_name')}"
        f"{_PLAMO('begin_tool_arguments')}<|plamo:constrain|>json<|plamo:msg|>{_ARGUMENTS}"
        f"{_PLAMO('end_tool_arguments')}{_PLAMO('end_tool_request')}",
        "",
        _PLAMO("end_tool_requests"),
    ),
    "muse muse_glimmer musespark": (
        "",
        f" to=$name<|message|><atem:function_calls>\n{_invoke('atem:')}\n</atem:function_calls>",
        "<|eom|><|start|>assistant",
        "<|eot|>",
    ),
    "gpt-oss openai": (
        "",
        f"<|channel|>commentary to=functions.$name <|constrain|>json<|message|>{_ARGUMENTS}",
        "<|call|><|start|>assistant",
        "<|call|>",
    ),
    "beam hf response_template": (
        "",
        " to=$name<|channel|>analysis <|constrain|>xml<|message|>"
        '<rfl:parameter name="city">\n$city\n</rfl:parameter>',
        "<|end|><|start|>assistant",
        "<|call|>",
    ),
}
TOOL_FORMATS = _by_name({names: _with_wide_bars(form) for names, form in _TOOL_FORMATS.items()})
# These formats have no room for a second call.
_ONE_CALL = "gigachat3", "internlm"
# What a required call looks like to a parser that leaves it to a JSON schema, and a named one.
REQUIRED = ("[", f'{{"name": "$name", "parameters": {_ARGUMENTS}}}', ", ", "]")
NAMED = ("", _ARGUMENTS, "", "")

# How a sentence stands before a call, in the formats where it is not bare.
_PREAMBLES = _by_name(
    {
        "muse muse_glimmer musespark": " to=user<|message|>$text<|eom|><|start|>assistant",
        "gpt-oss openai": "<|channel|>commentary<|message|>$text<|end|><|start|>assistant",
        "beam hf response_template": "<|channel|>analysis<|message|>$text<|end|><|start|>assistant",
        "inkling inkling2": "<|message_model|><|content_text|>$text<|end_message|>",
        "kimi_k3": "<|open|>response<|sep|>$text<|close|>response<|sep|>",
    }
)

_CHANNELS = (
    "<|channel|>analysis<|message|>$thought<|end|>"
    "<|start|>assistant<|channel|>final<|message|>$text<|return|>"
)
REASONING_FORMATS = _by_name(
    {
        "deepseek_r1 deepseek-r1 deepseek_v3 deepseek-v3 deepseek_v4 deepseek-v4 deepseek_v41 "
        "deepseek-v41 dots ernie45 flint gigachat35 gigachat4 glm45 glm47 granite_thinking_parser "
        "holo2 hunyuan hy_v3 hy_v4 interns1 iquest_q1 kimi_k2 ling3 mimo minicpmv minimax "
        "minimax_m2 minimax_m2_append_think minimax-append-think nanbeige nemotron_3 nemotron_v3 "
        "olmo3 poolside_v1 qwen3 qwen3-thinking qwen4 ripple step3 step3p5 step5 xing4_0 "
        "zaya": "<think>\n$thought\n</think>\n\n$text",
        "apertus2509": "<|inner_prefix|>$thought<|inner_suffix|>$text",
        "beam hf response_template gpt-oss openai_gptoss": _CHANNELS,
        "cohere_command3 cohere_command4": (
            "<|START_THINKING|>$thought<|END_THINKING|><|START_TEXT|>$text<|END_TEXT|>"
        ),
        "ergo": "<ctrl1>$thought<ctrl2>$text",
        "ernie55": "<ernie:think>$thought</ernie:think>$text",
        "gemma4": "<|channel>thought\n$thought<channel|>$text",
        "granite": "Here is my thought process: $thought Here is my response: $text",
        "hunyuan_a13b": "<think>\n$thought\n</think>\n<answer>\n$text\n</answer>",
        "inkling": (
            "<|message_model|><|content_thinking|>$thought<|end_message|>"
            "<|message_model|><|content_text|>$text<|end_message|>"
        ),
        "k2_horizon": "<ifm|think>$thought</ifm|think>$text",
        "kimi": "◁think▷$thought◁/think▷$text",
        "kimi_k3": (
            "<|open|>think<|sep|>$thought<|close|>think<|sep|>"
            "<|open|>response<|sep|>$text<|close|>response<|sep|>"
        ),
        "minimax_m3 minimax-m3": "<mm:think>$thought</mm:think>$text",
        "mistral": "[THINK]$thought[/THINK]$text",
        "muse muse_glimmer musespark": (
            " to=self<|message|>$thought<|eom|><|start|>assistant to=user<|message|>$text<|eot|>"
        ),
        "plamo3": f"{_PLAMO('begin_think')}$thought{_PLAMO('end_think')}$text",
        "seed_oss": "<seed:think>$thought</seed:think>$text",
    }
)


def write_calls(form, count):
    opening, call, between, closing = form
    calls = (
        Template(call).substitute(name=name, city=city, index=index)
        for index, (name, city) in enumerate(CALLS[:count])
    )
    return opening + between.join(calls) + closing


def tool_answers(parser):
    """A sentence and a call, a call alone, and two calls."""
    sentence = Template(_PREAMBLES.get(parser, "$text")).substitute(text=SENTENCE)
    one, two = (write_calls(TOOL_FORMATS[parser], count) for count in (1, 2))
    return [sentence + one, one, *([] if parser in _ONE_CALL else [two])]


def reasoning_answer(parser, text=SENTENCE):
    return Template(REASONING_FORMATS[parser]).substitute(thought=THOUGHT, text=text)


def all_answers():
    tools = (answer for parser in TOOL_FORMATS for answer in tool_answers(parser))
    return [*tools, *map(reasoning_answer, REASONING_FORMATS)]
