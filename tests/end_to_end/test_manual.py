"""The manual's commands, programs, links and names, as they are written there."""

import pkgutil
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from objdream.core import open_dataset
from objdream.core.cli import main
from objdream.core.config.overrides import override, read_overrides
from objdream.core.config.schema import Config
from objdream.core.storage.run import Run
from objdream.vla import Policy
from tests.support import FAST, objdream, served

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
# What a machine without a GPU or other benchmarks' data cannot run, and what runs until Ctrl-C or has its own test.
ELSEWHERE = (
    r"torchrun|libero(?! --plan)|robotwin|metaworld|--trt|--hours|--from|--tabletop|gym:|components"
    r"|objdream (review|serve|demo)"
)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def command_lines(text):
    return [
        line
        for block in blocks(text, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if re.search(r"(^| )objdream ", line)
    ]


def words_of(line):
    words = shlex.split(line, comments=True)
    return words[words.index("objdream") + 1 :]


def test_every_command_and_setting_that_is_shown_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("RoboTwin").mkdir()
    helps = [main.help, *(main.get_command(click.Context(main), name).help for name in main.list_commands(None))]
    shown = [line for text in PAGES.values() for line in command_lines(text)]
    shown += [
        part
        for text in helps
        for line in text.partition("Example")[2].splitlines()
        for part in line.split("&&")
        if "objdream " in part
    ]
    assert len(shown) > 60
    for name, *words in map(words_of, shown):
        given = main.get_command(click.Context(main), name).make_context(name, words).params
        override(Config(), read_overrides(given.get("config"), given.get("assignments", ())))


def test_the_commands_and_programs_run(tabletop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Policy, "parser", lambda *_: ["cup", "plate"])
    shutil.copytree(tabletop, "my_dataset")
    shorter = {
        "annotate": [
            "--boxes=my_dataset/boxes.json",
            *FAST,
            "--set=training.held_out=0.5",
            "--set=annotate.tracked_episodes=2",
        ],
        "train": ["--steps=2"],
        "eval": ["--episodes=1"],
    }
    pages = [PAGES[ROOT / "docs/guide.md"], *PAGES.values()]
    done = []
    for line in (line for text in pages for line in command_lines(text) if not re.search(ELSEWHERE, line)):
        if (words := words_of(line)) not in done:
            objdream(*words, *shorter.get(words[0], ()))
            done.append(words)
    assert {"inspect", "annotate", "train", "replay", "save", "eval", "reproduce"} <= {words[0] for words in done}

    episode = open_dataset("my_dataset")[0]
    sent = []
    frames = {camera: episode.frame(camera, 0) for camera in episode.cameras}
    robot = SimpleNamespace(frames=lambda: frames, state=lambda: episode.states[0], send=sent.append)
    with served(Policy.from_run(Run.open("for_the_robot"))) as server:
        for program in (each for text in PAGES.values() for each in blocks(text, "python")):
            program = program.replace("ws://127.0.0.1:8000", server.url).replace("{camera: frame}", "frames")
            exec(program, {"robot": robot, "steps": 3, "frames": frames, "state": episode.states[0]})
    assert len(sent) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_each_equation_has_its_code_and_its_test():
    rows = re.findall(r"^\| (.*) \| `([\w.]+)` \| `(test_\w+)` \|$", PAGES[ROOT / "docs/architecture.md"], re.MULTILINE)
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    for _, code, test in rows:
        assert pkgutil.resolve_name(f"objdream.{code}") and f"def {test}(" in tests
    assert {int(n) for name, *_ in rows for n in re.findall(r"\d+", name)} == set(range(1, 14))
