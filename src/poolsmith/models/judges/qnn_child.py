"""Where Qualcomm's compiler for the Hexagon NPU puts each operator of some ONNX models.

A script for the Python that has onnxruntime-qnn, with the options and output of `rknn_child.py`.
The platform is Hexagon's version and Qualcomm's number for the chip, as in 75:57. ONNX Runtime
writes what the compiler took as EPContext nodes, so any other node is on the CPU.
"""

import argparse
import importlib
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

_PROVIDER = "QNNExecutionProvider"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# They convert a model's inputs and outputs, and stay on the CPU by design.
_EDGES = ("QuantizeLinear", "DequantizeLinear")


def judge(model: str, platform: str, seconds: int) -> dict[str, Any]:
    """Build in a forked process: the compiler logs from C, and may abort."""
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "cpu.json")
        if not (child := os.fork()):
            signal.alarm(seconds)
            with log.open("w") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            os.chdir(folder)
            try:
                result.write_text(json.dumps(_left_on_cpu(model, platform)))
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if result.exists():
            cpu = json.loads(result.read_text())
            return {"verdict": "cpu" if cpu else "npu", "cpu": cpu, "errors": []}
        last_line = _COLOUR.sub("", log.read_text(errors="replace")).strip().rpartition("\n")[2]
    verdict = "timeout" if status == -signal.SIGALRM else "crashed"
    return {"verdict": verdict, "cpu": [], "errors": [last_line]}


def _left_on_cpu(model: str, platform: str) -> list[str]:
    onnx, runtime, qnn = map(importlib.import_module, ("onnx", "onnxruntime", "onnxruntime_qnn"))
    architecture, _, chip = platform.partition(":")
    options, built = runtime.SessionOptions(), Path("built.onnx").resolve()
    options.intra_op_num_threads = 1
    for key, value in {"enable": 1, "embed_mode": 1, "file_path": built}.items():
        options.add_session_config_entry(f"ep.context_{key}", str(value))
    runtime.register_execution_provider_library(_PROVIDER, qnn.get_library_path())
    options.add_provider_for_devices(
        [device for device in runtime.get_ep_devices() if device.ep_name == _PROVIDER],
        {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": architecture, "soc_model": chip},
    )
    runtime.InferenceSession(model, options, enable_fallback=False)
    nodes = onnx.load(built if built.exists() else model, load_external_data=False).graph.node
    kept = ("EPContext", "Constant", *_EDGES)
    return [f"{node.op_type}:{node.name}" for node in nodes if node.op_type not in kept]


def main() -> int:
    parser = argparse.ArgumentParser(description="Ask onnxruntime-qnn about ONNX models.")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--platform", required=True)
    parser.add_argument("--seconds", type=int, default=60, help="the time limit of each build")
    options = parser.parse_args()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    try:
        for name in ("onnxruntime_qnn", "onnxruntime", "onnx"):
            importlib.import_module(name)
    except ImportError as error:
        print(f"it needs onnxruntime-qnn and onnx: {error}", file=sys.stderr)
        return 2
    for model in options.models or (line.rstrip("\n") for line in sys.stdin):
        found = judge(str(Path(model).resolve()), options.platform, options.seconds)
        print(json.dumps({"model": model, **found}), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
