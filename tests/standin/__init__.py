"""A stand-in accelerator. It computes on the CPU, and is as strict as a GPU:

- an operation that mixes devices raises;
- `log.waits` counts each wait for the device, by the line that caused it;
- copies that do not block land late, and `log.races` counts those that a program races with.

`python -m tests.standin ARGS` is `classifiers ARGS` with the stand-in installed.
"""

import functools
import os
from pathlib import Path

NAME = "standin"
_HERE = Path(__file__).resolve().parent


@functools.cache
def install():
    """Makes it what `auto` selects, for good, in this process and in those that it starts."""
    from classifiers.device import runtime
    from tests.standin import backend

    backend.register()
    runtime._NEEDS = {NAME: "tests.standin.install()"} | runtime._NEEDS
    is_gpu = runtime.Device.is_gpu.fget
    runtime.Device.is_gpu = property(lambda device: device.kind == NAME or is_gpu(device))

    paths = [_HERE / "site", *os.environ.get("PYTHONPATH", "").split(os.pathsep), _HERE.parents[1]]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(str(path) for path in paths if path))
