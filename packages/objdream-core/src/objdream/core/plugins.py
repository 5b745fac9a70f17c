"""Entry points, through which a package reaches those that it may not import."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from objdream.core.errors import ObjDreamError, suggest

# Which package brings each entry point, to tell someone who lacks it.
PROVIDERS = {
    "commands": {
        "annotate": "annotate",
        "review": "annotate",
        "replay": "vla",
        "export": "deploy",
        "serve": "deploy",
        "collect": "sim",
        "eval": "sim",
    },
    "stages": {"1": "encoder", "2": "vla", "3": "vla"},
    "policies": {"objdream": "vla"},
    "backends": {"onnx": "deploy", "trt": "deploy"},
}


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=f"objdream.{group}").names)


def load_plugin(group: str, name: str) -> Any:
    for entry in entry_points(group=f"objdream.{group}", name=name):
        return entry.load()
    if package := PROVIDERS[group].get(name):
        raise ObjDreamError(f"this needs the package objdream-{package}: run `pip install .` in the ObjDream checkout")
    raise ObjDreamError(f"{name!r} is not among the {group}: {suggest(name, plugin_names(group))}")


def lazily(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name's module on first use, so that `--help` waits for none."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
