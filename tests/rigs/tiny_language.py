"""What the tiny models say, and their tokenizer: all bytes, a few words and a chat template."""

import json
import random
from itertools import pairwise
from pathlib import Path

END = "<|end|>"
# The models go round this text. The emoji is four tokens, none of which is a character.
STORY = " red fox, blue owl and green frog; old goat \N{FOX FACE} ran far from home. Then one cat"
# After each of these words the context decides whether the story goes on or jumps.
FORKS = {
    " fox": " and",
    " frog": " ran",
    " far": " old",
    ".": END,
    END: " blue",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: one cat{% endif %}"
)

_WORDS = [f" {word}" for word in STORY.translate(dict.fromkeys(b",;.")).split() if word.isascii()]
_FOR_JSON = ['{"', '":', '",', '"}', "true", "false"]
_TOKENS = [bytes([byte]) for byte in range(256)] + [t.encode() for t in (*_WORDS, *_FOR_JSON, END)]
# Engines pad a vocabulary to a multiple of 64. Every row that they can sample has a token here.
VOCABULARY = _TOKENS + [f"<{index}>".encode() for index in range(-len(_TOKENS) % 64)]


def token_id(text):
    return VOCABULARY.index(text.encode())


def encode(text):
    """The longest token at each place."""
    rest, ids = text.encode(), []
    while rest:
        token = max(filter(rest.startswith, VOCABULARY), key=len)
        ids.append(VOCABULARY.index(token))
        rest = rest.removeprefix(token)
    return ids


def _successors():
    story = encode(STORY)
    table = {token: [after] for token, after in pairwise(story + story[:1])}
    for word, jump in FORKS.items():
        table.setdefault(token_id(word), []).append(token_id(jump))
    return table


EOS = token_id(END)
SUCCESSORS = _successors()  # for each token of the language, those that may follow it


def prompt_ids(length, seed):
    """Exactly `length` tokens of the language, with a stray letter now and then."""
    chance = random.Random(seed)
    ids, token = [], chance.choice(list(SUCCESSORS))
    while len(ids) < length:
        token = chance.choice(SUCCESSORS[token])
        ids.append(chance.randrange(ord("a"), ord("z")) if chance.random() < 0.1 else token)
    return ids


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    vocabulary = {"".join(map(letters.get, token)): id_ for id_, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
