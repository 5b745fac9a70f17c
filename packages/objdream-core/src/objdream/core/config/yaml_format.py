"""Reads and writes settings as YAML 1.2, in which `010` is ten, and `1:30`, `no` and `2024-01-01` are text."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver

from objdream.core.errors import ObjDreamError

MAX_DEPTH = 32
# The library also finds these types of YAML 1.1 in a 1.2 document.
OLD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("timestamp", "merge", "value", "yaml")}
# What the library stumbles over, often a line later and with a message that does not name it.
HINTS = {
    "\xa0": "replace the no-break spaces with plain ones",
    "\n\t": "indent with spaces, not tabs",
    "\n//": "start a comment with #, not //",
}

KeyPath = tuple[str, ...]


class _Resolver(VersionedResolver):
    @property
    def processing_version(self) -> tuple[int, int]:
        return 1, 2  # even under a `%YAML 1.1` line, as the 1.2 specification asks

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if str(tag) in OLD_TAGS else tag


class _Composer(Composer):
    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):  # a few of them can stand for an endless or enormous tree
            raise MarkedYAMLError(problem="write the value out in place of this alias", problem_mark=event.start_mark)
        if self.depth > MAX_DEPTH:
            raise MarkedYAMLError(problem="this is nested too deeply", problem_mark=event.start_mark)
        if isinstance(event, ScalarEvent):  # JSON escapes a character such as an emoji in two halves
            event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        event.anchor = None  # nothing can refer to it, and the library would warn of a repeated one
        return super().compose_node(parent, index)


def parse(text: str | bytes, source: str, key: str | None = None) -> Any:
    """Returns what `text` holds, which is the value of `key` if one is given. An error starts with `source`."""
    yaml = YAML(typ="safe", pure=True)  # the C parser knows only YAML 1.1
    yaml.Resolver = _Resolver
    yaml.Composer = _Composer
    try:
        path = _split(key) if key else ()
        root = yaml.compose(text)
        if root is None:
            return None
        if key and isinstance(root, ScalarNode) and not root.style and str(text)[root.end_mark.index :].strip():
            return text.strip()  # a command line has no comments, so `take cup #2` is all text
        _refuse_repeats(root, path)
        return yaml.constructor.construct_document(root)
    except ObjDreamError as error:
        raise ObjDreamError(f"{source}: {error}") from None
    # The library raises the built-in errors at a value that does not fit its tag, and at an unknown version.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise ObjDreamError(f"{source} is not valid YAML: {_problem(error)}{_hint(text)}") from None


def dump(settings: Mapping[str, Any]) -> str:
    """Returns the text of a settings file from which `parse` reads `settings`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(dict(settings), text)
    return text.getvalue()


def _problem(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
        text = ", ".join(filter(None, [error.context, error.problem]))
        text += f" (line {mark.line + 1}, column {mark.column + 1})"
    return " ".join(text.split())


def _hint(text: str | bytes) -> str:
    readable = text.decode(errors="replace") if isinstance(text, bytes) else text
    unspaced = "\n" + readable.replace(" ", "")
    return next((f": {hint}" for sign, hint in HINTS.items() if sign in unspaced), "")


def _split(key: str) -> KeyPath:
    if key.count(".") > MAX_DEPTH:
        raise ObjDreamError(f"the key {key[:40]}... is nested too deeply")
    return tuple(key.split("."))


def _refuse_repeats(root: Node, path: KeyPath) -> None:
    """Refuses a key that has two values, however it is nested or dotted. One of them would be dropped in silence."""
    values: dict[KeyPath, Node] = {}
    sections: dict[KeyPath, Node] = {}
    for key, node in _leaves(root, path):
        parents = [key[:length] for length in range(1, len(key))]
        for given in (*parents, key):
            if given in values:
                raise _given_twice(given, values[given], node)
        if key in sections:
            raise _given_twice(key, sections[key], node)
        values[key] = node
        sections.update(dict.fromkeys(parents, node))
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                _refuse_repeats(item, (*key, str(index)))


def _leaves(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    """Yields each value that is not a mapping, with its full key."""
    if not isinstance(node, MappingNode):
        yield path, node
        return
    seen: dict[str, Node] = {}
    for name, value in node.value:
        if not isinstance(name, ScalarNode):
            raise ObjDreamError(f"the key on line {name.start_mark.line + 1} must be a name")
        key = path + _split(name.value)
        if len(key) > MAX_DEPTH:
            raise ObjDreamError(f"the key on line {name.start_mark.line + 1} is nested too deeply")
        if name.value in seen:
            raise _given_twice(key, seen[name.value], name)
        seen[name.value] = name
        yield from _leaves(value, key)


def _given_twice(key: KeyPath, first: Node, second: Node) -> ObjDreamError:
    lines = first.start_mark.line + 1, second.start_mark.line + 1
    where = f", on lines {lines[0]} and {lines[1]}" if lines[0] != lines[1] else ""
    return ObjDreamError(f"{'.'.join(key)!r} is given twice{where}: keep one")
