"""`objdream export`."""

import click

from objdream.core.cli import Options, Result, command


@command("export")
@click.option("--onnx", is_flag=True, help="ONNX graphs in float32, for the CPU. The default.")
@click.option("--trt", is_flag=True, help="TensorRT engines in bfloat16, for this GPU or else for an RTX 4090.")
def export(options: Options, onnx: bool, trt: bool) -> Result:
    """Export the encoder and the action expert, and check them against PyTorch.

    \b
    Example:
      objdream export --onnx --trt
    """
    run = options.open_trained_run()
    run.require(2)
    from objdream.deploy.exporting import export_onnx, export_trt

    results = {}
    with run.locked():
        if onnx or not trt:
            results["onnx"] = export_onnx(run)
        if trt:
            results["trt"] = export_trt(run)
    return results
