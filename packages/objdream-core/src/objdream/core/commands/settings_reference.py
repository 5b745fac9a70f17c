"""Builds the reference of all settings from the schema's docstrings, for the terminal or for the manual."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby, pairwise
from typing import Any, get_args

from pydantic import BaseModel

from objdream.core.cli import PRESETS
from objdream.core.config import schema as config
from objdream.core.config.overrides import preset_config
from objdream.core.errors import ErrorCode, ObjDreamError, suggest

REGENERATE = "objdream settings --markdown > docs/settings-reference.md"
MAX_TEXT_WIDTH = 120
TYPE_NAMES = {
    "boolean": "true or false",
    "integer": "integer",
    "number": "number",
    "string": "text",
    "object": "mapping",
    "null": "null",
}
BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
PAGE_START = f"""# Settings reference

This page lists every setting, with its default in each preset. `objdream settings PATTERN` prints the same entries, and
[Settings](settings.md) says how to change them. `null` leaves a setting unset. A key with `[]` is a field of each entry
in a list.

<!-- Generated from the schema. Do not edit it, but run: {REGENERATE} -->
"""


@dataclass(frozen=True)
class Setting:
    """One setting's entry in the reference."""

    key: str
    type: str
    description: str
    defaults: Mapping[str, Any]
    """The default in every preset, by the preset's name. It is empty for a field that must be given."""

    @property
    def section(self) -> str:
        return self.key.partition(".")[0] if "." in self.key else ""

    def as_json(self) -> dict[str, Any]:
        return {"type": self.type, "description": self.description, "defaults": self.defaults}


def all_settings() -> list[Setting]:
    """Returns every setting, in the schema's order."""
    presets = {name: preset_config(name).model_dump(mode="json") for name in PRESETS}
    return list(_settings(config.Config, "", presets))


def find_settings(pattern: str) -> list[Setting]:
    """Returns the settings whose keys contain `pattern`, or match it as a glob, ignoring case.

    If no key does, the settings whose descriptions contain `pattern` are returned. No match at all raises an error.
    """
    settings = all_settings()
    wanted = pattern.strip().lower()
    found = [setting for setting in settings if wanted in setting.key or fnmatchcase(setting.key, wanted)]
    found = found or [setting for setting in settings if wanted in setting.description.lower()]
    if not found:
        names = dict.fromkeys(name for setting in settings for name in (setting.key, *setting.key.split(".")))
        # Without a close match, `suggest` would list every setting.
        hint = suggest(wanted, names) if get_close_matches(wanted, names) else "run `objdream settings` to see them all"
        raise ObjDreamError(f"no setting matches {pattern!r}: {hint}", ErrorCode.INVALID_SETTING)
    return found


def as_text(settings: Sequence[Setting], width: int) -> str:
    """Returns a paragraph for each setting, for a terminal that is `width` characters wide."""
    wrapper = textwrap.TextWrapper(
        min(width, MAX_TEXT_WIDTH), "    ", "    ", break_long_words=False, break_on_hyphens=False
    )
    paragraphs = []
    for setting in settings:
        defaults = {preset: _as_typed(value) for preset, value in setting.defaults.items()}
        distinct = set(defaults.values())
        if len(distinct) > 1:
            default = "Default: " + ", ".join(f"{value} in {preset}" for preset, value in defaults.items())
        else:
            default = f"Default: {distinct.pop()}" if distinct else "It has no default, and must be given."
        heading = f"{setting.key}: {setting.type.replace('`', '')}"
        paragraphs.append("\n".join([heading, wrapper.fill(setting.description), wrapper.fill(default)]))
    return "\n\n".join(paragraphs)


def as_markdown(settings: Sequence[Setting]) -> str:
    """Returns the manual's page, with a table for each section."""
    lines = [PAGE_START]
    for section, members in groupby(settings, lambda setting: setting.section):
        lines += [f"## `{section}`\n", description(config.Config, section) + "\n"] if section else ["## General\n"]
        lines.append(_row(["Setting", "Type", "Description", *(f"`{preset}`" for preset in PRESETS)]))
        lines.append(_row(["---"] * (3 + len(PRESETS))))
        for setting in members:
            defaults = [_default_cell(setting, preset) for preset in PRESETS]
            lines.append(_row([f"`{setting.key}`", setting.type, setting.description, *defaults]))
        lines.append("")
    return "\n".join(lines)


def description(model: type[BaseModel], field: str) -> str:
    """Returns the docstring under a field, from the most derived class that declares the field, or ""."""
    owner = next(parent for parent in model.__mro__ if field in inspect.get_annotations(parent))
    return _docstrings().get((owner.__name__, field), "")


@cache
def _docstrings() -> dict[tuple[str, str], str]:
    """Returns the docstring of every field in the schema, by class name and field name."""
    # pydantic can read these too, but it does so on import, which would slow the start of every command.
    found = {}
    for model in ast.parse(inspect.getsource(config)).body:
        if isinstance(model, ast.ClassDef):
            for statements in pairwise(model.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[model.name, field] = " ".join(text.split())
    return found


def _settings(model: type[BaseModel], prefix: str, presets: Mapping[str, Mapping[str, Any]]) -> Iterator[Setting]:
    """Yields the entry of every field of `model` and its sections. `presets` has every preset's values for `model`."""
    properties = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        key = prefix + name
        defaults = {preset: values[name] for preset, values in presets.items() if name in values}
        if isinstance(field.default, BaseModel):
            yield from _settings(type(field.default), f"{key}.", defaults)
            continue
        yield Setting(key, _type(properties[name]), description(model, name), defaults)
        for inner in get_args(field.annotation):  # a section that is optional, or that is the entry of a list
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                fields = inner.model_json_schema()["properties"]
                inner_defaults = {
                    inner_name: schema["default"] for inner_name, schema in fields.items() if "default" in schema
                }
                separator = "[]." if properties[name].get("type") == "array" else "."
                yield from _settings(inner, key + separator, dict.fromkeys(presets, inner_defaults))


def _type(schema: Mapping[str, Any]) -> str:
    """Describes a JSON schema in words, such as `integer > 0, or null`."""
    if "anyOf" in schema:
        options = [_type(option) for option in schema["anyOf"]]
        return (", or " if any(" " in option for option in options) else " or ").join(options)
    if "$ref" in schema:
        return "mapping"
    if "enum" in schema or "const" in schema:
        *others, last = (f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
        return f"{', '.join(others)} or {last}" if others else last
    if schema["type"] == "array":
        return f"list ({_type(schema['items'])})"
    parts = [TYPE_NAMES[schema["type"]]]
    if bounds := [f"{sign} {schema[name]}" for name, sign in BOUNDS.items() if name in schema]:
        parts[0] += " " + " and ".join(bounds)
    if "multipleOf" in schema:
        parts.append(f"a multiple of {schema['multipleOf']}")
    return ", ".join(parts)


def _as_typed(value: Any) -> str:
    """Returns a value as it would be written in a settings file."""
    is_plain = isinstance(value, str) and value[:1].isalpha() and not set(value) & set(" \n")
    return value if is_plain else json.dumps(value)


def _default_cell(setting: Setting, preset: str) -> str:
    if preset not in setting.defaults:
        return "required"
    if isinstance(setting.defaults[preset], dict):  # too long for a table
        return f"see `objdream settings {setting.key}`"
    return f"`{_as_typed(setting.defaults[preset])}`"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
