"""Loads plug-ins through Python entry points, whose groups are named `objdream.GROUP`.

In this way a package can use another one without importing it, and other projects can extend ObjDream.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import distribution, entry_points
from typing import Any

from objdream.core.errors import ErrorCode, ObjDreamError, suggest

# The package that provides each built-in entry point. An error uses this table to say what must be installed.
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
# The other ObjDream packages that each package depends on, apart from core.
SIBLINGS = {
    "annotate": (),
    "encoder": (),
    "vla": ("encoder",),
    "deploy": ("client", "encoder", "vla"),
    "sim": ("client",),
}


def plugin_names(group: str) -> list[str]:
    """Returns the sorted names of the installed entry points in the group `objdream.<group>`."""
    return sorted(entry_points(group=f"objdream.{group}").names)


def load_plugin(group: str, name: str) -> Any:
    """Imports and returns the object that is registered as `name` in the entry-point group `objdream.<group>`.

    If an ObjDream package that is not installed provides the name, the error gives the command that installs it.
    """
    for entry in entry_points(group=f"objdream.{group}", name=name):
        return entry.load()
    if package := PROVIDERS.get(group, {}).get(name):
        install = install_command(package, "cpu" if package == "deploy" else "")
        raise ObjDreamError(
            f"this needs objdream-{package}, which is not installed: run `{install}`", ErrorCode.NOT_INSTALLED
        )
    raise ObjDreamError(f"{name!r} is not among the {group}: {suggest(name, plugin_names(group))}", ErrorCode.NOT_FOUND)


def install_command(package: str, extra: str = "") -> str:
    """Returns the pip command that installs `objdream-<package>` from the place that objdream-core came from.

    The command also names every ObjDream package that this one depends on, because none of them is on PyPI.
    """
    origin = json.loads(distribution("objdream-core").read_text("direct_url.json") or "{}")
    url = origin.get("url", "CHECKOUT/packages/objdream-core")
    if "vcs_info" in origin:
        url = f"git+{url}@{origin['vcs_info']['commit_id']}#subdirectory={origin['subdirectory']}"
    sources = []
    for name in ("core", *SIBLINGS[package], package):
        location = re.sub(
            r"(objdream[-_])core(?=[^/]*$)", rf"\g<1>{name}", url.rstrip("/")
        )  # in a folder or wheel name
        extras = f"[{extra}]" if extra and name == package else ""
        sources.append(f"objdream-{name}{extras} @ {location}" if "://" in location else location + extras)
    return shlex.join(["pip", "install", *sources])


def lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a `__getattr__` for `package` that imports a name's module only when the name is first used.

    `modules` maps each name to its module within the package. Importing the package then stays quick, as `--help`
    needs.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
