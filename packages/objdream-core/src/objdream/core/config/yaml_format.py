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

from objdream.core.errors import ErrorCode, ObjDreamError

MAX_DEPTH = 32
# ruamel.yaml recognises these YAML 1.1 types even in a 1.2 document. We read such values as text.
OLD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("timestamp", "merge", "value", "yaml")}
# Common mistakes and their fixes. ruamel.yaml often reports them a line later, and does not name them.
HINTS = {
    "\xa0": "replace the no-break spaces with plain ones",
    "\n\t": "indent with spaces, not tabs",
    "\n//": "start a comment with #, not //",
}

KeyPath = tuple[str, ...]


class _Resolver(VersionedResolver):
    """A resolver that decides the type of a plain value by the rules of YAML 1.2 only."""

    @property
    def processing_version(self) -> tuple[int, int]:
        return 1, 2  # even under a `%YAML 1.1` line, as the 1.2 specification asks

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if str(tag) in OLD_TAGS else tag


class _Composer(Composer):
    """A composer that refuses aliases and very deep nesting, with which a small file could exhaust memory."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):  # a few aliases can expand into an endless or enormous tree
            raise MarkedYAMLError(problem="write the value out in place of this alias", problem_mark=event.start_mark)
        if self.depth > MAX_DEPTH:
            raise MarkedYAMLError(problem="this is nested too deeply", problem_mark=event.start_mark)
        if isinstance(event, ScalarEvent):  # JSON escapes a character such as an emoji as a surrogate pair
            event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        event.anchor = None  # without aliases an anchor is useless, and a repeated one would cause a warning
        return super().compose_node(parent, index)


def parse(text: str | bytes, source: str, key: str | None = None) -> Any:
    """Parses YAML text and returns its value. Every error message starts with `source`, such as a file name.

    For `--set key=value`, pass the value as `text` and the setting's name as `key`.
    """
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
        raise ObjDreamError(f"{source}: {error}", error.code) from None
    # ruamel.yaml raises built-in errors for a value that does not fit its tag, and for an unknown YAML version.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise ObjDreamError(
            f"{source} is not valid YAML: {_problem(error)}{_hint(text)}", ErrorCode.INVALID_SETTING
        ) from None


def dump(settings: Mapping[str, Any]) -> str:
    """Returns `settings` as the text of a YAML file, which `parse` reads back unchanged."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(dict(settings), text)
    return text.getvalue()


def _problem(error: Exception) -> str:
    """Returns a parser's error as one line, with the line and column if they are known."""
    text = str(error)
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
        text = ", ".join(filter(None, [error.context, error.problem]))
        text += f" (line {mark.line + 1}, column {mark.column + 1})"
    return " ".join(text.split())


def _hint(text: str | bytes) -> str:
    """Returns advice to append to an error if the text has one of the mistakes in `HINTS`, or else an empty string."""
    readable = text.decode(errors="replace") if isinstance(text, bytes) else text
    unspaced = "\n" + readable.replace(" ", "")
    return next((f": {hint}" for sign, hint in HINTS.items() if sign in unspaced), "")


def _split(key: str) -> KeyPath:
    if key.count(".") > MAX_DEPTH:
        raise ObjDreamError(f"the key {key[:40]}... is nested too deeply", ErrorCode.INVALID_SETTING)
    return tuple(key.split("."))


def _refuse_repeats(root: Node, path: KeyPath) -> None:
    """Raises an error if a key is given twice, in nested or dotted form. One value would otherwise be ignored."""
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
            raise ObjDreamError(f"the key on line {name.start_mark.line + 1} must be a name", ErrorCode.INVALID_SETTING)
        key = path + _split(name.value)
        if len(key) > MAX_DEPTH:
            raise ObjDreamError(
                f"the key on line {name.start_mark.line + 1} is nested too deeply", ErrorCode.INVALID_SETTING
            )
        if name.value in seen:
            raise _given_twice(key, seen[name.value], name)
        seen[name.value] = name
        yield from _leaves(value, key)


def _given_twice(key: KeyPath, first: Node, second: Node) -> ObjDreamError:
    lines = first.start_mark.line + 1, second.start_mark.line + 1
    where = f", on lines {lines[0]} and {lines[1]}" if lines[0] != lines[1] else ""
    return ObjDreamError(
        f"{'.'.join(key)!r} is given twice{where}: keep one of the two entries", ErrorCode.INVALID_SETTING
    )
