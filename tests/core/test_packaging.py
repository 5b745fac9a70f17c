import json
import os
import shlex
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from objdream.core import plugins
from tests.support import PROGRAM

PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in Path(__file__).parents[2].glob("packages/*/pyproject.toml")
}


def requirements(project, extra=None):
    return list(map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"]))


def test_no_sibling_can_come_from_an_index_and_the_advice_names_them_all():
    for name, project in PROJECTS.items():
        siblings = [requirement for requirement in requirements(project) if "objdream" in requirement.name]
        assert all(
            str(requirement.specifier) == f"=={project['version']}" and "+" in project["version"]
            for requirement in siblings
        )
        if advised := plugins.SIBLINGS.get(name := name.removeprefix("objdream-")):
            assert {requirement.name for requirement in siblings} == {
                f"objdream-{requirement}" for requirement in ("core", *advised)
            }
        for group, entries in project.get("entry-points", {}).items() if name != "core" else ():
            assert {plugins.PROVIDERS[group.removeprefix("objdream.")][entry] for entry in entries} == {name}


def test_the_gpu_runtime_comes_without_the_cpu_one():
    deploy = PROJECTS["objdream-deploy"]
    for extra, runtimes in {None: [], "trt": [], "cpu": ["onnxruntime"], "gpu": ["onnxruntime-gpu"]}.items():
        assert [
            requirement.name for requirement in requirements(deploy, extra) if "onnxruntime" in requirement.name
        ] == runtimes


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///objdream-core/packages/objdream-core"}, "file:///objdream-core/packages/objdream-sim"),
        ({"url": "file:///d/objdream_core-0.1-py3-none-any.whl"}, "file:///d/objdream_sim-0.1-py3-none-any.whl"),
        (
            {"url": "file:///r", "vcs_info": {"commit_id": "abc"}, "subdirectory": "packages/objdream-core"},
            "git+file:///r@abc#subdirectory=packages/objdream-sim",
        ),
    ],
)
def test_a_missing_package_is_installed_from_where_core_came(monkeypatch, origin, expected):
    monkeypatch.setattr(plugins, "distribution", lambda _: SimpleNamespace(read_text=lambda _: json.dumps(origin)))
    monkeypatch.setattr(plugins, "entry_points", lambda **_: [])
    with pytest.raises(plugins.ObjDreamError) as error:
        plugins.load_plugin("commands", "collect")
    words = shlex.split(str(error.value).split("`")[1])
    assert words[-1] == f"objdream-sim @ {expected}" and len(words) == 5


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["replay", "reproduce", "review"]),
        ("eval li", ["libero", "libero-plus"]),
        ("train --sta", ["--stage"]),
        ("train --set components.r", ["components.routing", "components.relation"]),
        ("trian --sta", []),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""eval "$(_OBJDREAM_COMPLETE=bash_source objdream)"
        COMP_WORDS=(objdream {typed}); COMP_CWORD={len(typed.split())}
        _objdream_completion objdream; echo ${{COMPREPLY[@]}}"""
    path = {"PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=os.environ | path, capture_output=True, text=True)
    assert done.stdout.split() == offered and not done.stderr
