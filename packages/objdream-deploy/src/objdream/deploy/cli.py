"""The commands `objdream export` and `objdream serve`."""

import click

from objdream.core.cli import Options, Result, command


@command("export")
@click.option("--onnx", is_flag=True, help="Export ONNX graphs in float32, for ONNX Runtime. This is the default.")
@click.option(
    "--trt",
    is_flag=True,
    help="Build TensorRT engines in bfloat16: for this GPU if tensorrt is installed, and otherwise for an RTX 4090.",
)
@click.option(
    "--all",
    "all_graphs",
    is_flag=True,
    help="Also export the routed VLM backbone and DINOv2, so that the policy runs in one runtime.",
)
def export(options: Options, onnx: bool, trt: bool, all_graphs: bool) -> Result:
    """Export the object encoder and the action expert, and check them against PyTorch.

    TensorRT engines that cannot run on this machine are checked later, when they are loaded.

    \b
    Examples:
      objdream export --onnx --trt
      objdream export --trt --all
    """
    from objdream.core.config.schema import QUANTISED

    run = options.open_trained_run()
    run.require(2)
    if run.config.precision in QUANTISED:
        raise click.UsageError(
            "an export cannot be quantised, because its format fixes the precision: remove the precision setting"
        )
    from objdream.deploy.export.graphs import DEFAULT_GRAPHS, GRAPHS
    from objdream.deploy.export.pipeline import export_onnx, export_trt

    results = {}
    names = list(GRAPHS if all_graphs else DEFAULT_GRAPHS)
    with run.locked():
        if onnx or not trt:
            results["onnx"] = export_onnx(run, names)
        if trt:
            results["trt"] = export_trt(run, names)
    return results


@command("serve")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any address other than loopback needs an API key.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. With 0, the server chooses a free port.",
)
@click.option(
    "--backend",
    type=click.Choice(["torch", "onnx", "trt"]),
    default="torch",
    show_default=True,
    help="The runtime. For onnx and trt, run `objdream export` first.",
)
@click.option(
    "--api-key", envvar="OBJDREAM_API_KEY", show_envvar=True, help="The key that clients must send to connect."
)
@click.option(
    "--prompt",
    help="The instruction for requests that have none.  [default: the training instruction, if there is only one]",
)
@click.option(
    "--trust-pictures",
    is_flag=True,
    help="Do not hold the robot still when its cameras look swapped, flipped or in BGR order.",
)
@click.option("--while-attached", is_flag=True, hidden=True, help="Stop the server when standard input closes.")
def serve(
    options: Options,
    host: str,
    port: int,
    backend: str,
    api_key: str | None,
    prompt: str | None,
    trust_pictures: bool,
    while_attached: bool,
) -> Result:
    """Serve the policy over openpi's websocket protocol. Press Ctrl-C to stop the server.

    \b
    Examples:
      objdream serve
      OBJDREAM_API_KEY=... objdream serve --host 0.0.0.0 --backend trt
    """
    import asyncio
    import contextlib
    import os
    import signal
    import sys
    import threading

    run = options.open_trained_run(only_reads=True)
    run.require(2)
    from objdream.deploy.serve.server import Server
    from objdream.deploy.serve.sessions import Service
    from objdream.vla import Policy

    def load() -> Service:
        policy = Policy.from_run(run.with_settings({"interlocks.wiring": False}) if trust_pictures else run, backend)
        if prompt is not None:
            policy.prepare_instruction(prompt)  # This refuses a blank or overlong prompt before any robot connects.
        return Service(policy, prompt)

    def stop_when_detached() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    server = Server(host, port, api_key)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if while_attached:
        threading.Thread(target=stop_when_detached, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(server.run(load))
    return {name: server.counts[name] for name in ("connections", "requests", "refused", "failed")}
