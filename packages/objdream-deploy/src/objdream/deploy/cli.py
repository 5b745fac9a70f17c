"""`objdream export` and `objdream serve`."""

import click

from objdream.core.cli import Options, Result, command


@command("export")
@click.option("--onnx", is_flag=True, help="ONNX graphs in float32, for ONNX Runtime. The default.")
@click.option("--trt", is_flag=True, help="TensorRT engines in bfloat16, for this GPU or else for an RTX 4090.")
@click.option("--all", "whole", is_flag=True, help="The routed backbone and DINOv2 too, to run in one runtime.")
def export(options: Options, onnx: bool, trt: bool, whole: bool) -> Result:
    """Export the encoder and the action expert, and check them against PyTorch.

    \b
    Examples:
      objdream export --onnx --trt
      objdream export --trt --all
    """
    from objdream.core.config.schema import QUANTISED

    run = options.open_trained_run()
    run.require(2)
    if run.config.precision in QUANTISED:
        raise click.UsageError("an export has its format's own precision: quantise when the policy is loaded")
    from objdream.deploy.export.graphs import GRAPHS, USUAL
    from objdream.deploy.export.pipeline import export_onnx, export_trt

    results, names = {}, list(GRAPHS if whole else USUAL)
    with run.locked():
        if onnx or not trt:
            results["onnx"] = export_onnx(run, names)
        if trt:
            results["trt"] = export_trt(run, names)
    return results


@command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other than loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--backend", type=click.Choice(["torch", "onnx", "trt"]), default="torch", show_default=True)
@click.option("--api-key", envvar="OBJDREAM_API_KEY", show_envvar=True, help="What clients must send.")
@click.option("--prompt", help="For requests without one.  [default: the training instruction, if there is only one]")
@click.option("--trust-pictures", is_flag=True, help="Go on with cameras that look swapped, flipped or BGR.")
@click.option("--while-attached", is_flag=True, hidden=True, help="End when standard input does.")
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
    """Serve the policy over openpi's websocket protocol. Ctrl-C ends it.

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
            policy.text(prompt)  # refuses a blank or long one now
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
