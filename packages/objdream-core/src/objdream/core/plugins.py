"""Entry points, through which a package reaches those that it may not import."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import distribution, entry_points
from typing import Any

from objdream.core.errors import ObjDreamError, suggest

# Which package brings each entry point, and the siblings that it needs, to tell someone who lacks it.
PROVIDERS = {
    "commands": {
        **dict.fromkeys(("annotate", "review"), "annotate"),
        **dict.fromkeys(("replay", "save"), "vla"),
        **dict.fromkeys(("export", "serve"), "deploy"),
        **dict.fromkeys(("collect", "eval"), "sim"),
    },
    "stages": {"1": "encoder", "2": "vla", "3": "vla"},
    "policies": {"objdream": "vla"},
    "backends": {"onnx": "deploy", "trt": "deploy"},
}
SIBLINGS = {
    "annotate": (),
    "encoder": (),
    "vla": ("encoder",),
    "deploy": ("client", "encoder", "vla"),
    "sim": ("client",),
}


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=f"objdream.{group}").names)


def load_plugin(group: str, name: str) -> Any:
    for entry in entry_points(group=f"objdream.{group}", name=name):
        return entry.load()
    if package := PROVIDERS.get(group, {}).get(name):
        raise ObjDreamError(
            f"this needs objdream-{package}: run `{install_command(package, 'cpu' * (package == 'deploy'))}`"
        )
    raise ObjDreamError(f"{name!r} is not among the {group}: {suggest(name, plugin_names(group))}")


def install_command(package: str, extra: str = "") -> str:
    """From where objdream-core came. It names every sibling, since none is on an index."""
    origin = json.loads(distribution("objdream-core").read_text("direct_url.json") or "{}")
    url = origin.get("url", "CHECKOUT/packages/objdream-core")
    if "vcs_info" in origin:
        url = f"git+{url}@{origin['vcs_info']['commit_id']}#subdirectory={origin['subdirectory']}"
    sources = []
    for name in ("core", *SIBLINGS[package], package):
        own = re.sub(r"(objdream[-_])core(?=[^/]*$)", rf"\g<1>{name}", url.rstrip("/"))  # a folder, or a wheel
        extras = f"[{extra}]" if extra and name == package else ""
        sources.append(f"objdream-{name}{extras} @ {own}" if "://" in own else own + extras)
    return shlex.join(["pip", "install", *sources])


def lazily(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name's module on first use, so that `--help` waits for none."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
