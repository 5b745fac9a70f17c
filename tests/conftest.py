import copy
import functools
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.projects import Project
from tests.support import FAST, objdream

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that one process runs the others meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_learning.py")


@pytest.fixture(scope="session", autouse=True)
def frozen_models_loaded_once():
    """The encoder's pretrained models are loaded hundreds of times, and a copy is made several times sooner."""
    from objdream.encoder import frozen

    load = frozen.load_model
    first = functools.cache(load)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            frozen,
            "load_model",
            lambda kind, name: copy.deepcopy(first(kind, name)) if "@" in name else load(kind, name),
        )
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the sample recordings belong to their authors and are kept outside the project, in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tabletop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabletop") / "dataset"
    objdream("collect", "tabletop", folder, "--episodes", 3)
    return folder


@pytest.fixture(scope="session")
def annotated_run(tabletop, tmp_path_factory):
    """Shared: a test that writes works on a copy."""
    run = tmp_path_factory.mktemp("annotated") / "run"
    objdream("annotate", tabletop, "--boxes", tabletop / "boxes.json", "--preset", "tiny", "--run", run, *FAST)
    return run


@pytest.fixture(scope="session")
def trained_run(annotated_run, tmp_path_factory):
    """Shared: a test that writes works on a copy."""
    run = shutil.copytree(annotated_run, tmp_path_factory.mktemp("trained") / "run")
    objdream("train", "--steps", 20, "--run", run)
    return run


@pytest.fixture(scope="session")
def small_project(tmp_path_factory):
    """Shared: a test that writes works on a copy."""
    return Project.trained(tmp_path_factory.mktemp("small") / "project")


@pytest.fixture
def project(small_project, tmp_path):
    return Project(shutil.copytree(small_project.folder, tmp_path / "project"))


@pytest.fixture
def page():
    """Of a real browser. The test fails if a script in it does."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH: `make browser` installs it")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        errors = []
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert not errors


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")
