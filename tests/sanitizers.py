"""Runs the extension's tests under the address and undefined-behaviour sanitizers.

The extension is built in a temporary folder, so the checkout keeps its own.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = [f"tests/data/test_{name}.py" for name in ("native", "augment", "render")]
TESTS.append("tests/data/test_zip.py::test_damage_never_passes_for_an_image")
FLAGS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g -fno-wrapv"


def build_and_rerun():
    compiler = os.environ.get("CC", "gcc")
    # Python is not built with them. The sanitizer needs C++'s library to follow torch's exceptions.
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    if (bundled := Path(sys.prefix, "lib", "libstdc++.so.6")).exists():
        runtimes[1] = str(bundled)
    with tempfile.TemporaryDirectory() as folder:
        build = ["setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder]
        flags = dict(CC=compiler, CFLAGS=FLAGS, LDFLAGS=FLAGS)
        subprocess.run([sys.executable, *build], env=os.environ | flags, check=True)
        (extension,) = Path(folder).rglob("_resize*.so")
        loaded = dict(LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
        return subprocess.call(
            [sys.executable, "-m", "tests.sanitizers", extension], env=os.environ | loaded
        )


def run_tests(extension):
    import pytest

    spec = importlib.util.spec_from_file_location("classifiers.data.images._resize", extension)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from classifiers.data.images import render

    assert render.kernel.__file__ == extension
    return pytest.main(["-q", "--capture=sys", *TESTS])  # a sanitizer's report must get out


if __name__ == "__main__":
    sys.exit(run_tests(sys.argv[1]) if sys.argv[1:] else build_and_rerun())
