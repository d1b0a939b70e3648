"""Times the runtime from a JPEG file to a result, against timm and a plain ONNX Runtime script.

With --serve, it loads `classifiers-serve` from 32 clients instead, and compares its CPU time.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import timm
import torch
from PIL import Image

import classifiers
from classifiers_runtime import Model
from classifiers_runtime.providers import import_onnxruntime

CLIENTS = 32


def timm_script(folder: Path) -> Callable[[list[Path]], Any]:
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.inference_mode()
    def predict(file: Path) -> int:
        return network(transform(Image.open(file).convert("RGB"))[None]).softmax(1).argmax().item()

    return lambda files: list(map(predict, files))


def plain_script(model: Path) -> Callable[[list[Path]], Any]:
    session = import_onnxruntime().InferenceSession(model)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    size, method = metadata["image_size"], Image.Resampling[metadata["interpolation"].upper()]

    def predict(file: Path) -> int:
        image = Image.open(file).convert("RGB")
        factor = metadata["resize"] / min(image.size)
        width, height = (round(side * factor) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        image = image.resize((width, height), method).crop((left, top, left + size, top + size))
        return session.run(None, {"images": np.asarray(image).transpose(2, 0, 1)[None]})[0].argmax()

    return lambda files: list(map(predict, files))


def compare(checkpoint: Path, exported: Path, files: list[Path], rounds: int) -> None:
    native = classifiers.export(checkpoint, exported.with_name("native"), format="native")
    model = Model(exported)
    ways = {
        "timm": timm_script(native.path),
        "Pillow and ONNX Runtime": plain_script(exported),
        "Model": model.predict,
        "Model, a call for each file": lambda files: list(map(model.predict, files)),
        "Model with OpenVINO": Model(exported, provider="openvino").predict,
    }
    pairs = zip(model(files), classifiers.Predictor(checkpoint)(files))
    same = sum(ours.prediction == theirs.prediction for ours, theirs in pairs)
    print(f"Model gives Predictor's class for {same} of {len(files)} images.")
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, predict in ways.items():
            predict(files[:8])
            start = time.perf_counter()
            predict(files)
            times[name].append(1000 * (time.perf_counter() - start) / len(files))
    first, second, *_ = medians = [statistics.median(each) for each in times.values()]
    for name, ms in zip(ways, medians):
        print(f"{name:30}{ms:7.1f} ms{first / ms:6.2f}x timm{second / ms:6.2f}x the plain script")


def load_server(exported: Path, files: list[Path], seconds: float) -> None:
    contents, model = [file.read_bytes() for file in files], Model(exported, reject_unknown=None)
    model(contents[:8])
    start = time.process_time()
    model(contents * 2)
    alone = (time.process_time() - start) / len(contents) / 2

    def send(url: str, end: float, first: int) -> Counter[int]:
        statuses = Counter[int]()
        with httpx.Client(trust_env=False, timeout=60) as client:
            while time.monotonic() < end:
                content = contents[(first * 7 + statuses.total()) % len(contents)]
                statuses[client.post(url, files={"images": content}).status_code] += 1
        return statuses

    command: list[Any] = [Path(sys.executable).with_name("classifiers-serve"), exported]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url, process = server.stdout.readline().split()[-1], psutil.Process(server.pid)
            before, memory = sum(process.cpu_times()[:2]), []
            with ThreadPoolExecutor(CLIENTS) as pool:
                client = functools.partial(send, f"{url}predict", time.monotonic() + seconds)
                counts = pool.map(client, range(CLIENTS))
                for _ in range(6):
                    time.sleep(seconds / 6)
                    memory.append(process.memory_info().rss // 10**6)
                statuses = sum(counts, Counter[int]())
            served = (sum(process.cpu_times()[:2]) - before) / statuses.total()
        finally:
            server.terminate()
    print(f"Statuses: {dict(statuses)}. Memory in MB, at even intervals: {memory}")
    print(f"CPU time for an image: {1000 * served:.1f} ms, {served / alone:.2f} times Model's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="of a timm network, with a centre crop")
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", type=float, metavar="SECONDS")
    args = parser.parse_args()
    files = sorted(f for f in args.photos.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg"))
    with tempfile.TemporaryDirectory() as folder:
        exported = classifiers.export(args.checkpoint, Path(folder, "model.onnx")).path
        if args.serve:
            load_server(exported, files, args.serve)
        else:
            compare(args.checkpoint, exported, files, args.rounds)


if __name__ == "__main__":
    main()
