"""YAML files, and typed settings built from them."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from processing.files import naming, read_text

MAX_YAML_CHARACTERS, MAX_YAML_VALUES = 1 << 20, 100_000


class SettingError(ValueError):
    """A wrong key or value, where the code that finds it does not know which file it came from."""


class FromScratch(int):
    """A count of steps that is meant for random weights. Fine-tuning takes it as a default, not as a wish."""


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-4` as text, and lets a repeated key win silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, Any] = {}
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and seen.setdefault(str(key.value), value.value) != value.value:
                raise ValueError(f"line {key.start_mark.line + 1} sets `{key.value}` again, to another value")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str) -> Any:
    if len(text) > MAX_YAML_CHARACTERS:
        raise ValueError(f"a config is limited to {MAX_YAML_CHARACTERS >> 20} MB")
    try:
        values = yaml.load("\n".join(line.rstrip() for line in text.split("\n")), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from error
    pending = [values]  # aliases can make a short file stand for billions of values
    for count, value in enumerate(pending):
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(pending) + count > MAX_YAML_VALUES:
            raise ValueError(f"a config is limited to {MAX_YAML_VALUES} values")
    return values


def read_yaml(path: Path) -> dict[str, Any]:
    with naming(path):
        if not isinstance(values := parse_yaml(read_text(path)), dict):
            raise ValueError("it is empty, or holds something other than `key: value` lines")
        return values


def check_keys(keys: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, 1, 0)
            raise SettingError(
                f"unknown key `{prefix}{key}`" + "".join(f"; did you mean `{prefix}{name}`?" for name in nearest)
            )


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key at every depth."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def typed(value: Any, kind: Any, key: str = "") -> Any:
    """`value` as the annotated `kind`, or a ValueError that names the key."""
    origin, options, prefix = typing.get_origin(kind), typing.get_args(kind), f"{key}." if key else ""
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        for option in options[1:]:
            if type(value) is option:
                return value
        return typed(value, options[0], key)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return typing.cast(type, kind)(**typed_options(value, typing.get_type_hints(kind), prefix))
    if origin is typing.Literal:
        value = "no" if value is False else value  # as YAML reads a bare `no`
        if value in options:
            return value
        raise SettingError(f"`{key}` must be one of {', '.join(map(repr, options))}, not {value!r}")
    if origin is dict and isinstance(value, dict):
        return value
    if origin is not None and origin is not dict and isinstance(value, list | tuple):
        return [typed(item, options[0], key) for item in value]
    if (
        type(value) is kind
        or (kind, type(value)) in ((float, int), (int, FromScratch))
        or (kind is int and type(value) is float and value.is_integer())
    ):
        return kind(value)
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    wanted = names.get(kind, "a list" if origin not in (None, dict) else "a group of `key: value` lines")
    raise SettingError(f"`{key}` must be {wanted}, not {value!r}")


def typed_options(values: dict[str, Any], hints: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    check_keys(values, hints, prefix)
    return {name: typed(value, hints[name], prefix + name) for name, value in values.items()}
