"""Builds a `Config` from a preset, a settings file and `--set` assignments."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from objdream.core.config.schema import WRONG_TRUTH_VALUE, Config
from objdream.core.config.yaml_format import parse
from objdream.core.errors import ErrorCode, ObjDreamError, suggest

PRESET_FOLDER = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20
PAPER_GPU_BYTES = 23e9  # a 24 GB GPU can train the `paper` preset with LoRA
RECIPES = ("libero", "robotwin")

Model = TypeVar("Model", bound=BaseModel)


def default_preset() -> str:
    """Returns `tiny` without a CUDA GPU, `paper` if the first GPU has about 24 GB or more, and otherwise `small`."""
    if not find_spec("torch"):
        return "tiny"
    import torch

    if not torch.cuda.is_available():
        return "tiny"
    return "paper" if torch.cuda.get_device_properties(0).total_memory > PAPER_GPU_BYTES else "small"


def preset_config(name: str) -> Config:
    """Returns the settings of the preset `tiny`, `small` or `paper`."""
    start = validate(Config, {"preset": name}, "settings")
    return override(start, read_overrides(PRESET_FOLDER / f"{name}.yaml"))


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Returns a validated copy of `config` with `overrides` merged in. Their keys may be nested or dotted."""
    return validate(Config, merge(config.model_dump(), overrides), "settings")


def read_overrides(file: Path | None, assignments: Iterable[str] = ()) -> dict[str, Any]:
    """Returns the settings of a file and of `key=value` assignments, as one nested dictionary.

    `file` may also be the name of a recipe. An assignment overrides the file and any earlier assignment.
    """
    overrides: dict[str, Any] = {}
    if file:
        if str(file) in RECIPES and not file.is_file():
            file = PRESET_FOLDER / f"{file}.yaml"
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ObjDreamError(
                f"{file} is over 1 MB, which is too large for a settings file", ErrorCode.INVALID_SETTING
            )
        content = parse(file.read_bytes(), str(file)) or {}
        if not isinstance(content, dict):
            raise ObjDreamError(f"the settings file {file} must hold `key: value` lines", ErrorCode.INVALID_SETTING)
        overrides = merge({}, content)
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ObjDreamError(f"--set {assignment} has no value: write key=value", ErrorCode.INVALID_SETTING)
        key = key.strip()
        overrides = merge(overrides, {key: parse(value, f"--set {key:.80}", key)})
    return overrides


def validate(model: type[Model], values: Any, source: str, code: ErrorCode | None = None) -> Model:
    """Builds the pydantic `model` from `values`, or raises a one-line error that starts with `source`.

    Unless `code` is given, the error's code is INVALID_SETTING for a `Config` and INVALID_INPUT for any other model.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        default_code = ErrorCode.INVALID_SETTING if model is Config else ErrorCode.INVALID_INPUT
        raise ObjDreamError(f"{source}: {_explain(model, error)}", code or default_code) from None


def _explain(model: type[BaseModel], error: ValidationError) -> str:
    """Describes one of the problems in `error`. An unknown key is preferred, because a typo often causes the others."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"]]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}: {suggest(path[-1], _known_keys(model, path[:-1]))}"
    if problem["type"] == WRONG_TRUTH_VALUE:
        return f"{key} {problem['msg']}"
    found = "" if isinstance(problem["input"], dict) else f", not {problem['input']!r:.60}"
    return f"{key or 'top level'}: {problem['msg']}{found}"


def _known_keys(model: type[BaseModel], path: list[str]) -> Iterable[str]:
    """Returns the keys that are allowed in the section of `model` at `path`."""
    root = model.model_json_schema()
    schema = root
    for part in path:
        schema = schema.get("properties", {}).get(part) or schema.get("items") or schema["additionalProperties"]
        schema = next((option for option in schema.get("anyOf", ()) if "$ref" in option), schema)
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema["properties"]


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` updated with `overrides`, recursively. In `overrides`, `{"a.b": 1}` means `{"a": {"b": 1}}`."""
    merged = dict(base)
    for dotted, value in overrides.items():
        key, _, rest = str(dotted).partition(".")
        if rest:
            value = {rest: value}
        if isinstance(value, Mapping):
            value = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged
