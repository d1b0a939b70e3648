"""Runs an ONNX model with ONNX Runtime or OpenVINO. Neither is allowed to send telemetry."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import UserError, import_extra, require

Runner = Callable[[np.ndarray], list[np.ndarray]]  # from uint8 images to outputs, in any thread
_OPENVINO_PRECISIONS = {"openvino": "f32", "openvino-bf16": "bf16"}
_SUFFIX = "ExecutionProvider"


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library loads
    onnxruntime = import_extra("onnxruntime", "export", "onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def metadata_texts(data: bytes, name: str) -> dict[str, str]:
    """Returns the metadata of an ONNX file, or raises `UserError` if `data` is no such file."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(data, options, [f"CPU{_SUFFIX}"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UserError(
            f"{name} is not an ONNX file that ONNX Runtime can open: {error}\nWrite one with "
            "`classifiers export CHECKPOINT --output model.onnx`."
        ) from error
    return session.get_modelmeta().custom_metadata_map


def open_runner(data: bytes, provider: str, num_threads: int) -> Runner:
    """Loads a model. It raises `UserError`, and never uses another provider than the one named."""
    if precision := _OPENVINO_PRECISIONS.get(provider.lower()):
        return _openvino(data, precision, num_threads)
    onnxruntime = import_onnxruntime()
    names = {n.removesuffix(_SUFFIX).lower(): n for n in onnxruntime.get_available_providers()}
    names.pop("azure", None)  # it only calls remote services
    full_name = names.get(provider.lower().removesuffix(_SUFFIX.lower()))
    require(
        full_name,
        f"The provider {provider!r} is not available. Choose one of "
        f"{', '.join(dict.fromkeys([*names, *_OPENVINO_PRECISIONS]))}, or install a build of ONNX "
        "Runtime that has it, such as onnxruntime-gpu for cuda.",
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    # Idle threads must not spin, since other threads are decoding images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(data, options, [full_name])
    require(
        full_name in session.get_providers(),
        f"ONNX Runtime could not start the provider {provider!r}. Its message above says why.",
    )
    return lambda images: session.run(None, {"images": images})


def _openvino(data: bytes, precision: str, num_threads: int) -> Runner:
    # OpenVINO reports even its import, unless this module is missing.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    core = import_extra("openvino", "runtime:openvino", "openvino").Core()
    require(
        precision == "f32" or "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"),
        "This CPU has no bfloat16 instructions. Use the provider openvino.",
    )
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": num_threads}
    settings["ENABLE_CPU_PINNING"] = False  # the cores are shared with the decoding of images
    compiled, lock = core.compile_model(core.read_model(data), "CPU", settings), threading.Lock()

    def run(images: np.ndarray) -> list[np.ndarray]:
        with lock:  # a call uses all cores, and two first calls at once can deadlock OpenVINO
            return list(compiled([images]).to_tuple())

    return run
