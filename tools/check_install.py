"""Installs the last commit in new environments outside the checkout, and has each installation do its job.

It needs uv beside this Python. Strangers' packages with our names are on offer throughout, and must never be taken.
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

ROOT, UV = Path(__file__).resolve().parents[1], str(Path(sys.executable).with_name("uv"))
NEEDS = {"client": (), "core": (), **{name: ("core", *others) for name, others in SIBLINGS.items()}}
SHORT = [f"--set=stage{number}.steps=2" for number in (1, 2, 3)]
DEMO = ["demo", "--demonstrations=2", "--episodes=1", "--set=annotate.tracked_episodes=1", *SHORT]
# In this order, each leaves what the next starts from.
JOBS = {
    "sim": ["collect", "tabletop", "data", "--episodes=2"],
    "core": ["inspect", "data"],
    "annotate": ["annotate", "data", "--boxes=data/boxes.json", "--set=annotate.tracked_episodes=1", *SHORT],
    "encoder": ["train", "--stage=1"],
    "vla": ["train"],
    "deploy": ["export"],
}


def run(*words: object, fails: bool = False) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if bool(done.returncode) != fails:
        raise click.ClickException(f"{shlex.join(map(str, words))}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def install(name: str, *sources: object) -> Path:
    """A new environment's folder of programs."""
    run(UV, "venv", "--seed", "--python", sys.executable, f"env-{name}")
    run(UV, "pip", "install", "--python", f"env-{name}", "--find-links", "strangers", *sources)
    return Path(f"env-{name}/bin").absolute()


def offer_strangers() -> None:
    Path("strangers").mkdir()
    for name in ("objdream", *(f"objdream_{each}" for each in NEEDS)):
        for version in ("0.1.0", "99"):
            with zipfile.ZipFile(f"strangers/{name}-{version}-py3-none-any.whl", "w") as wheel:
                info = f"{name}-{version}.dist-info"
                wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", "")


def wheel(name: str) -> str:
    return f"{next(Path('dist').absolute().glob(f'objdream_{name}-*.whl'))}{'[cpu]' * (name == 'deploy')}"


def ours(programs: Path) -> set[str]:
    listed = json.loads(run(UV, "pip", "list", "--quiet", "--python", programs / "python", "--format=json"))
    if strangers := [each for each in listed if "objdream" in each["name"] and not each["version"].endswith("+src")]:
        raise click.ClickException(f"{strangers} came from an index")
    return {each["name"] for each in listed if each["name"].startswith(("objdream", "onnxruntime", "torch"))}


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory(dir=Path.home()) as scratch:  # beside uv's cache, which it links from
        os.chdir(scratch)
        offer_strangers()
        run("git", "clone", ROOT, "clone")
        for name in NEEDS:
            run(UV, "build", "--wheel", "--out-dir", "dist", f"clone/packages/objdream-{name}")

        run(install("client", wheel("client")) / "python", "-c", "from objdream.client import Client, Driver")
        for name, job in JOBS.items():
            programs = install(name, *map(wheel, [*NEEDS[name], name]))
            run(programs / "objdream", *job)
            click.echo(f"{name} did its job with {', '.join(sorted(ours(programs)))}")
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
        # pip too, which resolves the root's siblings in its own way. It finds the libraries there already.
        run(programs / "pip", "uninstall", "--yes", *(f"objdream-{name}" for name in NEEDS))
        run(programs / "pip", "install", "--find-links", "strangers", origin)
        run(programs / "objdream", *DEMO, "--run=demo-git")
        click.echo(f"The demo ran from wheels and from a git URL, with {', '.join(sorted(ours(programs)))}")

        needed = [*map(wheel, NEEDS["deploy"]), wheel("deploy").replace("[cpu]", "[gpu,trt]")]
        resolved = run(UV, "pip", "install", "--dry-run", "--python", "env-client", *needed)
        runtimes = [line[3:] for line in resolved.splitlines() if "onnxruntime" in line or "tensorrt" in line]
        click.echo(f"The gpu extra takes {', '.join(runtimes)}")


if __name__ == "__main__":
    main()
