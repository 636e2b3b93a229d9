"""Tokenizers that spell every one of `answers`, and the ids of an answer."""

import json
import re
from pathlib import Path

from tests.rigs.answers import END, SKIPPED, all_answers, tool_answers

# For the parsers that read their format from the tokenizer's files.
_RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {
            "open": "<|channel|>analysis<|message|>",
            "close": "<|end|><|start|>assistant",
        },
        "content": {"open": "<|channel|>final<|message|>", "close": "<|return|>"},
        "tool_calls": {
            "open_pattern": r" to=(?P<name>\w+)<\|channel\|>analysis "
            r"<\|constrain\|>xml<\|message\|>",
            "close": ["<|end|><|start|>assistant", "<|call|>"],
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r'<rfl:parameter name="(?P<key>\w+)">'
                r"\n(?P<value>.*?)\n</rfl:parameter>"
            },
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
    },
}
# The tags that a model would have as single tokens.
_MARKER = re.compile(
    r'\]<\]minimax\[>\[|<\|"\|>|\uff5c(?:DSML|GCML)\uff5c|\[/?(?:THINK|TOOL_CALLS)\]|◁/?think▷'
    r"|<(?!/?(?:\uff5c[DG]|city|param>|parameter|function>|invoke|answer))[^<>\s=]+>"
)
# Parsers look these up, though no answer here has them.
_OTHER_MARKERS = (
    *("<|im_start|>", "<assistant>", "<response>", "</response>", "<|CHATBOT_TOKEN|>"),
    *("<|content_model_end_sampling|>", "Ġ</"),
)
# Hunyuan's reasoning parser knows its tags by the ids of their pieces.
_HUNYUAN_IDS = {"<th": 14023, "ink": 771, ">Ċ": 397, "</": 524, "think": 27963, "answer": 9399}
_HUNYUAN_TAGS = {
    "<think>\n": ["<th", "ink", ">Ċ"],
    "\n</think>\n<answer>\n": ["Ċ", "</", "think", ">Ċ", "<", "answer", ">Ċ"],
    "\n</answer>": ["Ċ", "</", "answer", ">"],
}
_ERGO_TAGS = [f"<ctrl{number}>" for number in (0, 1, 2, 3, 4, 100)]
VOCABULARY_SIZE = max(_HUNYUAN_IDS.values()) + 1


def encode_harmony(answer):
    """The ids that gpt-oss would write. Its answers end on a token of their format."""
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding

    encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    return encoding.encode(answer, allowed_special="all")


def encode(tokenizer, answer):
    """The answer's token ids, and the token that ends it."""
    ids = []
    # Ergo's tokenizer does not find its control tokens in a text.
    tags = {tag: [tag] for tag in _ERGO_TAGS} | (_HUNYUAN_TAGS if "<answer>" in answer else {})
    for part in re.split(f"({'|'.join(tags)})", answer):
        if part in tags:
            ids += tokenizer.convert_tokens_to_ids(tags[part])
        else:
            ids += tokenizer.encode(part, add_special_tokens=False)
    return [*ids, tokenizer.eos_token_id]


def save_model_files(folder):
    """All that a front end reads of a model. Its tokens are tags, ASCII words and single bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    text = "\n".join(all_answers())
    markers = sorted({*_MARKER.findall(text), *_OTHER_MARKERS})
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = re.split(r"[^\0-\x7f]", _MARKER.sub("\n", text))
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(words, trainer)

    trained = json.loads(tokenizer.to_str())["model"]
    pieces = [*sorted(trained["vocab"], key=trained["vocab"].get), END, SKIPPED, *markers]
    pieces = [piece for piece in dict.fromkeys(pieces) if piece not in _HUNYUAN_IDS]
    pieces += [f"unused{i}" for i in range(len(pieces), VOCABULARY_SIZE - len(_HUNYUAN_IDS))]
    for piece in sorted(_HUNYUAN_IDS, key=_HUNYUAN_IDS.get):
        pieces.insert(_HUNYUAN_IDS[piece], piece)
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer.model = models.BPE(vocabulary, [tuple(merge) for merge in trained["merges"]])
    tokenizer.add_tokens(markers)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=SKIPPED,
        chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}<|start|>assistant",
    ).save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    settings = json.loads(path.read_text()) | {"response_template": _RESPONSE_TEMPLATE}
    path.write_text(json.dumps(settings))

    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=201088,  # room for the ids of gpt-oss
        hidden_size=64,
        num_attention_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=32768,
        bos_token_id=None,
        eos_token_id=vocabulary[END],
    ).save_pretrained(folder)
    return str(folder)


def save_ergo_tokenizer(folder):
    """Ergo's parsers work only with a SentencePiece model that has its control tokens."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(re.split(r"[^ -;=?-~]", " ".join(tool_answers("ergo")))),
        model_prefix=str(Path(folder, "tokenizer")),
        model_type="bpe",
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        pad_id=3,
        control_symbols=_ERGO_TAGS,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return str(folder)
