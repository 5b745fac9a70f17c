"""Making a `Config` from a preset, a file and `--set` assignments."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from objdream.core.config.schema import WRONG_TRUTH_VALUE, Config
from objdream.core.config.yaml_format import parse
from objdream.core.errors import ObjDreamError, suggest

PRESET_FOLDER = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20
PAPER_GPU_BYTES = 23e9  # a 24 GB card, which trains the `paper` preset through LoRA
RECIPES = ("libero", "robotwin")

Model = TypeVar("Model", bound=BaseModel)


def default_preset() -> str:
    """The largest preset that this machine can train."""
    if not find_spec("torch"):
        return "tiny"
    import torch

    if not torch.cuda.is_available():
        return "tiny"
    return "paper" if torch.cuda.get_device_properties(0).total_memory > PAPER_GPU_BYTES else "small"


def preset_config(name: str) -> Config:
    start = validate(Config, {"preset": name}, "settings")
    return override(start, read_overrides(PRESET_FOLDER / f"{name}.yaml"))


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    return validate(Config, merge(config.model_dump(), overrides), "settings")


def read_overrides(file: Path | None, assignments: Iterable[str] = ()) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if file:
        if str(file) in RECIPES and not file.is_file():
            file = PRESET_FOLDER / f"{file}.yaml"
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ObjDreamError(f"{file} is over 1 MB, too large for a settings file")
        content = parse(file.read_bytes(), str(file)) or {}
        if not isinstance(content, dict):
            raise ObjDreamError(f"{file} must hold `key: value` lines")
        overrides = merge({}, content)
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ObjDreamError(f"--set {assignment} has no value: write key=value")
        key = key.strip()
        overrides = merge(overrides, {key: parse(value, f"--set {key:.80}", key)})
    return overrides


def validate(model: type[Model], values: Any, source: str) -> Model:
    """`model` from `values`, or a one-line error that starts with `source`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        path = [str(part) for part in problem["loc"]]
        if problem["type"] == "extra_forbidden":
            hint = suggest(path[-1], _known_keys(model, path[:-1]))
            raise ObjDreamError(f"{source}: unknown key {'.'.join(path)!r}: {hint}") from None
        if problem["type"] == WRONG_TRUTH_VALUE:
            raise ObjDreamError(f"{source}: {'.'.join(path)} {problem['msg']}") from None
        found = "" if isinstance(problem["input"], dict) else f", not {problem['input']!r:.60}"
        raise ObjDreamError(f"{source}: {'.'.join(path) or 'top level'}: {problem['msg']}{found}") from None


def _known_keys(model: type[BaseModel], path: list[str]) -> Iterable[str]:
    root = schema = model.model_json_schema()
    for part in path:
        schema = schema.get("properties", {}).get(part) or schema.get("items") or schema["additionalProperties"]
        schema = next((option for option in schema.get("anyOf", ()) if "$ref" in option), schema)
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema["properties"]


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Nested update, in which `a.b: 1` means `a: {b: 1}`."""
    merged = dict(base)
    for dotted, value in overrides.items():
        key, _, rest = str(dotted).partition(".")
        if rest:
            value = {rest: value}
        if isinstance(value, Mapping):
            value = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged
