"""Reads a user's table: any letter case will do, numbers may be quoted, and a misspelt key suggests the right one."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from tunefarm.core.errors import InputError, suggestion

Item = TypeVar("Item")
_REQUIRED: Any = object()
_NUMBER = re.compile(r"[-+]?(([0-9]{1,40}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "a table"}


class FieldError(InputError):
    def __init__(self, message: str, word: str = "") -> None:
        """`word` is text by which the place can be found in a file."""
        super().__init__(message)
        self.word = word


def plain_key(key: object) -> str:
    return re.sub(r"[-_\s]|\.$", "", unicodedata.normalize("NFKC", str(key)).lower())


def as_kind(value: Any, *kinds: type) -> Any:
    """Reads `"64"` or `64.0` as a number, and `"true"` as a boolean, where the kinds do not take it as it is."""
    if isinstance(value, str) and str not in kinds:
        word = unicodedata.normalize("NFKC", value).strip().lower()
        if bool in kinds and word in ("true", "false"):
            return word == "true"
        if (int in kinds or float in kinds) and _NUMBER.fullmatch(word):
            value = int(word) if int in kinds and word.lstrip("+-").isdecimal() else float(word)
    if isinstance(value, float) and int in kinds and float not in kinds and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


class Fields:
    def __init__(self, data: object, where: str, keys: Collection[str], open_ended: bool = False) -> None:
        """If it is `open_ended`, an unknown key is refused only when it is much like one that is missing."""
        self._where, self._data = where, dict[str, Any]()
        if not isinstance(data, Mapping):
            raise FieldError(f"{where or 'it'} must be a table, with keys such as {next(iter(keys))}")
        known = {plain_key(key): key for key in keys}
        for key, value in data.items():
            if (name := known.get(plain_key(key))) in self._data:
                raise self.error(str(key), "it is given twice; keep one")
            if name:
                self._data[name] = value
        absent = [plain for plain, key in known.items() if key not in self._data]
        for key in (str(key)[:80] for key in data if plain_key(key) not in known):
            if not open_ended or difflib.get_close_matches(plain_key(key), absent, 1, 0.85):
                raise self.error(key, f"unknown key; {suggestion(key, keys) or 'use ' + ', '.join(keys)}")

    def __contains__(self, key: str) -> bool:
        return self._data.get(key) is not None

    def error(self, key: str, cause: str, word: str = "") -> FieldError:
        path = f"{self._where}.{key}" if self._where else key
        return FieldError(f"{path}: {cause}", word or key)

    def get(self, key: str, *kinds: type, default: Any = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise FieldError(f"{self._where or 'it'} has no {key}; add one")
            return default
        return self._checked(key, self._data[key], kinds)

    def each(self, key: str, *kinds: type, default: Any = _REQUIRED) -> list[Any]:
        """Returns a list of values. A single item may stand for a list of one."""
        given = self.get(key, default=default)
        return [self._checked(key, one, kinds) for one in (given if isinstance(given, list | tuple) else [given])]

    def word(self, key: str, choices: Collection[str], default: Any = _REQUIRED) -> str:
        given = self.get(key, str, default=default)
        if found := [choice for choice in choices if plain_key(choice) == plain_key(given)]:
            return found[0]
        raise self.error(
            key, f"it is {given[:40]!r}; {suggestion(given, choices) or 'use ' + ', '.join(choices)}", given
        )

    def within(self, key: str, read: Callable[[Any], Item], value: Any) -> Item:
        """Names the key in any error that reading the value raises."""
        try:
            return read(value)
        except FieldError:
            raise
        except InputError as error:
            raise self.error(key, str(error), value if isinstance(value, str) else "") from None

    def _checked(self, key: str, value: Any, kinds: tuple[type, ...]) -> Any:
        value = as_kind(value.item() if kinds and isinstance(value, np.generic) else value, *kinds)
        if kinds and (not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds)):
            wanted = (_KINDS[kind] for kind in kinds if kind is not int or float not in kinds)
            raise self.error(key, f"it is {repr(value)[:40]}; give {' or '.join(wanted)}")
        return value
