"""Keeps tokens, passwords and signatures out of what is saved or shown. People mail their reports."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from audiobench.errors import redact

T = TypeVar("T")

MASK = "***"
LEAST_KNOWN_CHARACTERS = 6  # a shorter secret is masked beside its name only, or ordinary words would go too

# A tokeniser's special tokens are no secrets.
_TOKENS = ("bos", "eos", "sos", "pad", "unk", "unknown", "blank", "mask", "sep", "cls", "start", "end", "delimiter")
_VOCABULARY = "".join(f"(?<!{name}[ _-])" for name in _TOKENS)
_ENDING = (
    rf"{_VOCABULARY}token|secret|passw(?:or)?d|passphrase|credentials?|signature|authorization"
    r"|(?<![a-z])(?:sig|auth)|(?:db|user|proxy|smtp)[_.-]?(?:pass|pwd)"
    r"|(?:api|access|account|auth|secret|private|license|wandb|comet|hf|openai)[_.-]?key(?:[_-]?id)?"
)
_NAME = rf"(?<![\w.-])[\w.-]{{0,80}}?(?:{_ENDING})"
_NOT_A_SWITCH = r"(?!(?:true|false|none|null)\b)"
# Each ends in the secret, as the group "value".
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_NAME}['"]?\s?[=:]\s?(?P<quote>['"])(?P<value>(?:(?!(?P=quote)).)+)""",
        rf"""(?<='){_NAME}=(?P<value>(?:'"'"'|[^'\n])+)(?=')""",
        rf"""{_NAME}={_NOT_A_SWITCH}(?P<value>[^\s'"&]*[^\s'"&,.)\]}}])""",
        rf"""(?=--?\w){_NAME}['"]?,?\s+(?P<quote>['"])(?!-)(?P<value>(?:'"'"'|(?!(?P=quote)).)+)""",
        rf"""(?=--?\w){_NAME}\s+(?!-){_NOT_A_SWITCH}(?P<value>[^\s'"]+)""",
        r"\b(?:Bearer|Authorization:? (?:Basic|Token))\s+(?P<value>[\w.~+/=-]{8,})",
        r"""\blogin(?:\(key=['"]|\s+)(?P<value>[\w-]{20,})""",
        r"\b(?:password|secret|api_key):[ ]+(?P<value>[^\s'\"]+)",
        r"\bcurl\b[^\n]* (?:-u|--user) [^\s:]*:(?P<value>[^\s'\"]+)",
        r"(?-i:\b(?P<value>hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|A[KS]IA[A-Z0-9]{16})\b)",
    )
]
_IS_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_ORDINARY = re.compile(r"/.*|[a-z]{,10}")  # a path or a plain word, which is masked beside its name only
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<value>[^\s@]+)@")


def masked(value: T, command: str = "") -> T:
    """Mask the secrets in a text, or in all the text of a record.

    What this process's arguments, its environment or `command` give as a secret is masked wherever it appears.

    >>> masked("python train.py --hf_token abc --tokens bpe.txt")
    'python train.py --hf_token *** --tokens bpe.txt'
    """
    known = sorted(set(_known_secrets([command, shlex.join(sys.argv)])), key=len, reverse=True)
    return _masked(value, known)  # type: ignore[no-any-return]


def _known_secrets(commands: list[str]) -> Iterable[str]:
    found = [value for name, value in os.environ.items() if _IS_SECRET_NAME.fullmatch(name)]
    matches = (match for text in commands for kind in (*_SECRETS, _URL_PASSWORD) for match in kind.finditer(text))
    found += [match["value"].replace("'\"'\"'", "'") for match in matches]
    return (value for value in found if len(value) >= LEAST_KNOWN_CHARACTERS and not _ORDINARY.fullmatch(value))


def _masked(value: Any, known: list[str]) -> Any:
    if isinstance(value, str):
        return _masked_text(value, known)
    if isinstance(value, dict):
        return {key: MASK if _names_a_secret(key, part) else _masked(part, known) for key, part in value.items()}
    if type(value) in (list, tuple) and not (value and isinstance(value[0], float)):
        return type(value)(_masked(part, known) for part in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _masked(getattr(value, field.name), known) for field in fields(value)})
    return value


def _names_a_secret(key: object, value: object) -> bool:
    return isinstance(key, str) and isinstance(value, str) and bool(value) and bool(_IS_SECRET_NAME.fullmatch(key))


def _masked_text(text: str, known: list[str]) -> str:
    text = redact(text)
    for secret in known:
        text = text.replace(secret, MASK)
    for kind in _SECRETS:
        text = kind.sub(lambda match: match[0][: match.start("value") - match.start()] + MASK, text)
    return text
