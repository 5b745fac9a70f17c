"""Installs the last commit in new environments outside the checkout, and runs a command in every installation.

uv must be installed beside this Python. Fake packages with ObjDream's names are available to the installer throughout,
and the check fails if one of them is installed.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import click

from objdream.core.plugins import SIBLINGS

ROOT = Path(__file__).resolve().parents[1]
UV = str(Path(sys.executable).with_name("uv"))
NEEDS = {"client": (), "core": (), **{name: ("core", *others) for name, others in SIBLINGS.items()}}
SHORT = [f"--set=stage{number}.steps=2" for number in (1, 2, 3)]
DEMO = ["demo", "--demonstrations=2", "--episodes=1", "--set=annotate.tracked_episodes=1", *SHORT]
# The command that tests each package. The order matters, because a command uses the output of the earlier ones.
JOBS = {
    "sim": ["collect", "tabletop", "data", "--episodes=2"],
    "core": ["inspect", "data"],
    "annotate": ["annotate", "data", "--boxes=data/boxes.json", "--set=annotate.tracked_episodes=1", *SHORT],
    "encoder": ["train", "--stage=1"],
    "vla": ["train"],
    "deploy": ["export"],
}


def run(*words: object, fails: bool = False) -> str:
    """Runs a program and returns its output. The program must succeed, or must fail if `fails` is true."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if bool(done.returncode) != fails:
        raise click.ClickException(f"{shlex.join(map(str, words))}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def install(name: str, *sources: object) -> Path:
    """Creates the environment `env-<name>`, installs `sources` in it, and returns its `bin` folder."""
    run(UV, "venv", "--seed", "--python", sys.executable, f"env-{name}")
    run(UV, "pip", "install", "--python", f"env-{name}", "--find-links", "strangers", *sources)
    return Path(f"env-{name}/bin").absolute()


def write_fake_packages() -> None:
    """Writes empty wheels with ObjDream's names, like those that a stranger could upload to PyPI."""
    Path("strangers").mkdir()
    for name in ("objdream", *(f"objdream_{package}" for package in NEEDS)):
        for version in ("0.1.0", "99"):
            with zipfile.ZipFile(f"strangers/{name}-{version}-py3-none-any.whl", "w") as wheel:
                info = f"{name}-{version}.dist-info"
                wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", "")


def wheel(name: str) -> str:
    """Returns the pip argument that installs the built wheel of `objdream-<name>`."""
    path = next(Path("dist").absolute().glob(f"objdream_{name}-*.whl"))
    return f"{path}[cpu]" if name == "deploy" else str(path)


def installed_packages(programs: Path) -> set[str]:
    """Returns the installed ObjDream, onnxruntime and torch packages. It fails if a fake package is installed."""
    listed = json.loads(run(UV, "pip", "list", "--quiet", "--python", programs / "python", "--format=json"))
    ours = [package for package in listed if "objdream" in package["name"]]
    if strangers := [package for package in ours if not package["version"].endswith("+src")]:
        raise click.ClickException(f"{strangers} came from an index")
    return {package["name"] for package in listed if package["name"].startswith(("objdream", "onnxruntime", "torch"))}


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory(dir=Path.home()) as scratch:  # on the disk of uv's cache, so uv can link files
        os.chdir(scratch)
        write_fake_packages()
        run("git", "clone", ROOT, "clone")
        for name in NEEDS:
            run(UV, "build", "--wheel", "--out-dir", "dist", f"clone/packages/objdream-{name}")

        run(install("client", wheel("client")) / "python", "-c", "from objdream.client import Client, Driver")
        for name, job in JOBS.items():
            programs = install(name, *map(wheel, [*NEEDS[name], name]))
            run(programs / "objdream", *job)
            click.echo(f"{name} did its job with {', '.join(sorted(installed_packages(programs)))}")
        run(UV, "pip", "install", "--python", "env-client", "--find-links", "strangers", wheel("sim"), fails=True)

        origin = f"git+{Path('clone').absolute().as_uri()}"
        for name, core in {"wheel": wheel("core"), "git": f"{origin}#subdirectory=packages/objdream-core"}.items():
            programs = install(f"advised-{name}", core)
            advice = run(programs / "objdream", "collect", fails=True).split("`")[1]
            run(programs / "python", "-m", *shlex.split(advice))
            run(programs / "objdream", "collect", "tabletop", f"data-{name}", "--episodes=1")
            click.echo(f"A missing package was installed by the advice: {advice}")

        programs = install("wheels", *map(wheel, NEEDS))
        run(programs / "objdream", *DEMO, "--run=demo-wheels")
        install("git", origin)
        # Test pip too, because it resolves the packages differently. The third-party libraries stay installed.
        run(programs / "pip", "uninstall", "--yes", *(f"objdream-{name}" for name in NEEDS))
        run(programs / "pip", "install", "--find-links", "strangers", origin)
        run(programs / "objdream", *DEMO, "--run=demo-git")
        click.echo(
            f"The demo ran from wheels and from a git URL, with {', '.join(sorted(installed_packages(programs)))}"
        )

        needed = [*map(wheel, NEEDS["deploy"]), wheel("deploy").replace("[cpu]", "[gpu,trt]")]
        resolved = run(UV, "pip", "install", "--dry-run", "--python", "env-client", *needed)
        runtimes = [line[3:] for line in resolved.splitlines() if "onnxruntime" in line or "tensorrt" in line]
        click.echo(f"The gpu extra takes {', '.join(runtimes)}")


if __name__ == "__main__":
    main()
