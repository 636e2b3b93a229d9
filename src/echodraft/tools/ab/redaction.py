"""Keep the secrets of a command line out of all that `ab` prints, since results get passed on."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from echodraft.flags import settings

HIDDEN = "***"

_OUR_FLAGS = frozenset(setting.name for setting in settings({}))
_TELLING_LENGTH = 8  # a shorter text may well occur by chance
_SECRET = r"(?:keys?|token|secrets?|pass(?:word|wd|phrase)?|credentials?|auth\w{0,9}|headers?|salt)"
_SECRET_NAME = re.compile(rf"(?i){_SECRET}$")
_SECRET_VALUES = [
    re.compile(rf"""(?i){_SECRET}["']?\s*[=:]\s*(?:"([^"]+)"|'([^']+)'|([^\s"'&]+))"""),
    re.compile(r"""(?i)\b(?:Bearer|Basic) ([^\s"']+)"""),
    re.compile(
        r"://[^\s/:@]*:([^@]*\S*)@|://([^\s/:@]+)@"
    ),  # a URL's password, or a token in its place
]


class Redactor:
    """Knows the secrets in some command lines and settings, and hides them in any text."""

    def __init__(self, words: Iterable[str]) -> None:
        self._secrets = set(_secrets_in(words))

    def add_words(self, words: Iterable[str]) -> None:
        self._secrets.update(_secrets_in(words))

    def add_settings(self, environment: Mapping[str, str]) -> None:
        """Any variable but ours may hold a secret, whatever it is called."""
        for name, value in environment.items():
            self.add_words([f"{name}={value}"])
            if name not in _OUR_FLAGS and len(value) >= _TELLING_LENGTH:
                self._secrets.add(value)

    def add_inherited_environment(self) -> None:
        """A server inherits this process's environment, and may print it."""
        found = _secrets_in(f"{name}={value}" for name, value in os.environ.items())
        self._secrets |= {secret for secret in found if len(secret) >= _TELLING_LENGTH}

    def hide(self, text: str) -> str:
        spellings = {each for s in self._secrets if s for each in (s, unquote(s), repr(s)[1:-1])}
        for secret in sorted(spellings, key=len, reverse=True):
            edges = ("", "") if len(secret) >= _TELLING_LENGTH else (r"(?<!\w)", r"(?!\w)")
            text = re.sub(re.escape(secret).join(edges), HIDDEN, text)
        return text


def shown_flags(text: str, environment: Mapping[str, str], arguments: list[str]) -> str:
    """A set of flags as it was typed, unless it sets a variable that is not ours or has secrets."""
    words = [f"{k}={v if k in _OUR_FLAGS else HIDDEN}" for k, v in environment.items()] + arguments
    shown = [*map(Redactor(words).hide, words)]
    # The shell's quotes can split a secret, so only the parsed words are searched.
    return text if shown == shlex.split(text) else " ".join(shown)


def shown_body(body: dict[str, Any]) -> dict[str, Any]:
    """A logged request may have a tenant's salt, or the key that the client sent."""
    return {key: HIDDEN if _SECRET_NAME.search(key) else value for key, value in body.items()}


def _secrets_in(words: Iterable[str]) -> Iterator[str]:
    follows_secret_option = False  # which may take several values, as vLLM's --api-key does
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--") or re.fullmatch(r"-[a-zA-Z]+", word):
            follows_secret_option = not equals and bool(_SECRET_NAME.search(name))
        elif follows_secret_option:
            yield word
        if _SECRET_NAME.search(name):
            yield value
        for pattern in _SECRET_VALUES:
            yield from (found[found.lastindex or 0] for found in pattern.finditer(word))
        with suppress(ValueError):
            if len(inner := shlex.split(word)) > 1:  # such as the script of `bash -c`
                yield from _secrets_in(inner)
