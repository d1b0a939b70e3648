"""The real MLflow with a local store, and the real W&B client offline."""

import contextlib
import http.server
import json
import os
import signal
import socket
import struct
import sys
import threading

import psutil
import pytest
from detectron2.config import LazyCall as L

import classifiers
from classifiers.engine.trackers import MLflow, WandB
from classifiers.engine.trackers.outgoing import without_images
from tests.helpers import TINY, succeeds, wait_for

pytestmark = pytest.mark.services
BOTH = "train.trackers=[mlflow,wandb]"
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
}


@pytest.fixture(autouse=True)
def _nothing_leaves(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    places = {f"WANDB_{name}_DIR": tmp_path / "client" for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in (_QUIET | places).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:  # in place of the addresses that W&B has by default
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def in_mlflow():
    """Each tracked run, oldest first, with its points as sorted (step, name, value)."""
    from mlflow import MlflowClient

    client = MlflowClient()
    experiment = client.get_experiment_by_name("classifiers").experiment_id
    runs = client.search_runs([experiment], order_by=["start_time ASC"])
    for run in runs:
        history = (client.get_metric_history(run.info.run_id, name) for name in run.data.metrics)
        run.points = sorted((p.step, p.key, p.value) for points in history for p in points)
    return runs


class OfflineRun:
    """What one job left for `wandb sync`: protocol buffers in LevelDB's log format."""

    def __init__(self, file):
        from wandb.proto.wandb_internal_pb2 import Record

        self.folder, self.points, self.summary, self.config = file.parent, [], {}, {}
        data, at, payload = file.read_bytes(), 7, b""
        while at < len(data):
            if (room := -at % 32768) < 7:
                at += room
            size, part = struct.unpack_from("<HB", data, at + 4)
            payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
            if part in (1, 4):  # whole, or the last
                self._note(Record.FromString(payload))
                payload = b""

    def _note(self, record):
        def values(items):
            return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

        if record.HasField("run"):
            self.run = record.run
        if record.HasField("exit"):
            self.exit_code = record.exit.exit_code
        self.summary |= values(record.summary.update)
        self.config |= values(record.config.update)
        row = values(record.history.item)
        self.points += [(row["_step"], k, v) for k, v in row.items() if not k.startswith("_")]


def in_wandb(folder):
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    return list(map(OfflineRun, files))


def curves(points):
    """Without timings, which differ when a step is taken again."""
    names = ("total_loss", "lr", "accuracy", "val_loss")
    return sorted(point for point in points if point[1] in names)


def logged(run):
    return curves((row["iteration"], *item) for row in run.metrics for item in row.items())


def test_one_tracked_run_through_a_kill_a_stop_a_crash_and_the_end(run, monkeypatch):
    arguments = [BOTH, "train.checkpointer.period=7", "train.eval_period=10"]
    with monkeypatch.context() as patch:
        patch.setenv("HANG_AT", "13")
        process = run.start(*arguments, "--num-gpus", 2)
    wait_for(lambda: "hanging" in process.output and process.output.count("Tracking:") == 2)
    process.popen.kill()  # with iterations 7, 9 and 11 sent, and the checkpoint at 6
    for fault, at, status in (("STOP_AT", "17", "KILLED"), ("CRASH_AT", "25", "FAILED")):
        with monkeypatch.context() as patch, contextlib.suppress(KeyError):
            patch.setenv(fault, at)
            assert run.attempt(*arguments, "--resume").code == 128 + signal.SIGTERM
        assert [tracked.info.status for tracked in in_mlflow()] == [status]
    run.train(*arguments, "--resume", "train.max_iter=32")
    assert "Tracking with" not in run.output
    wait_for(lambda: not process.family())

    (tracked,), parts = in_mlflow(), in_wandb(run.folder)
    assert (tracked.info.status, tracked.info.run_name) == ("FINISHED", "run")
    assert [part.exit_code for part in parts] == [255, 255, 1, 0]
    assert len({part.run.run_id for part in parts}) == 1
    assert curves(tracked.points) == curves(p for part in parts for p in part.points)
    assert [point[:2] for point in curves(tracked.points)] == [point[:2] for point in logged(run)]
    for found in (tracked.data.metrics, parts[-1].summary):
        assert found["final/accuracy"] == run.scores["accuracy"]
    assert tracked.data.params["train.seed"] == str(run.checkpoint()["seed"])
    assert tracked.data.params["train.max_iter"] == "30"
    assert tracked.data.tags["changed.train.max_iter"] == "32"
    assert parts[-1].config["train.max_iter"] == 32
    report = without_images((run.folder / "report.html").read_text())
    for folder in (run.folder.parent / "mlruns", parts[-1].folder):
        assert [page.read_text() for page in folder.rglob("*.html")] == [report]


def test_fit_sends_a_finished_run_and_leaves_nothing_behind(run, digits):
    def state():
        handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
        children = {child.pid for child in psutil.Process().children()}
        variables = {k: v for k, v in os.environ.items() if k.startswith(("MLFLOW", "WANDB"))}
        clients = [name in sys.modules for name in ("mlflow", "wandb")]
        return handlers, children, variables, clients, sys.stdout.write, threading.enumerate()

    def fit(*trackers, **options):
        overrides = {"train.trackers": list(trackers), "train.max_iter": 9, "train.device": "cpu"}
        return classifiers.fit(digits, TINY, run.folder, overrides, **options)

    fit()
    before = state()
    fit(L(MLflow)(name="mine", tags={"line": 3}), L(WandB)(project="steel"), resume=True)
    assert state() == before
    (tracked,), (offline,) = in_mlflow(), in_wandb(run.folder)
    assert curves(tracked.points) == curves(offline.points) == logged(run)
    assert (tracked.info.run_name, tracked.data.tags["line"]) == ("mine", "3")
    assert offline.run.project == "steel"

    fit(overwrite=True)  # with no tracker, and still the end of that tracked run
    fit("wandb", resume=True)
    assert len({part.run.run_id for part in in_wandb(run.folder)}) == 2


def test_folds_and_eval_only_are_runs_of_their_own(run):
    arguments = run.arguments("train.trackers=wandb", "train.max_iter=2")
    succeeds("cross-validate", "--folds", 2, *arguments)
    folds = [part.run for fold in (0, 1) for part in in_wandb(run.folder / f"fold_{fold}")]
    assert [fold.display_name for fold in folds] == ["run/fold_0", "run/fold_1"]
    assert {fold.run_group for fold in folds} == {"run"}

    weights = run.folder / "fold_0/model_final.pth"
    scoring = run.sibling("new").train(
        "--eval-only", "train.trackers=wandb", f"train.init_checkpoint={weights}"
    )
    (scored,) = in_wandb(scoring.folder)
    assert (scored.run.display_name, scored.run.job_type) == ("new (eval)", "eval")
    assert scored.summary["final/accuracy"] == scoring.scores["accuracy"]
    assert scored.config["weights"] == str(weights) and not scored.points


class WandBWithoutUploads(WandB):
    def write_results(self, scores, report):
        raise OSError("no room for the report")


def test_a_wandb_run_ends_as_finished_after_a_failed_upload(run):
    run.train(f"train.trackers=[{{_target_: {__name__}.WandBWithoutUploads}}]", "train.max_iter=2")
    (offline,) = in_wandb(run.folder)
    assert (offline.exit_code, offline.summary["status"]) == (0, "finished")
    assert run.output.count("no room for the report") == 1


def test_a_client_that_cannot_start_costs_one_warning(run):
    tracker = "{_target_: classifiers.engine.trackers.WandB, project: a/b}"
    run.train(f"train.trackers=[{tracker}]", "train.max_iter=2")
    (warning,) = (line for line in run.output.splitlines() if "Tracking with WandB" in line)
    assert "a/b" in warning and run.checkpoint()["status"] == "finished"


@pytest.mark.parametrize("send_images", [False, True])
def test_images_and_their_names_are_sent_only_when_asked(run, digits, send_images):
    calls = (f"_target_: classifiers.engine.trackers.{name}" for name in ("MLflow", "WandB"))
    asking = ", ".join(f"{{{call}, send_images: true}}" for call in calls)
    run.train(f"train.trackers=[{asking}]" if send_images else BOTH, "train.max_iter=2")
    (offline,) = in_wandb(run.folder)
    in_store = [run.folder.parent / "mlflow.db", *(run.folder.parent / "mlruns").rglob("*")]
    # The client's logs stay here. `wandb sync` sends the .wandb file and the folder `files`.
    to_sync = [*offline.folder.glob("*.wandb"), *offline.folder.glob("files/**/*")]
    for files in (in_store, to_sync):
        sent = b"".join(file.read_bytes() for file in files if file.is_file())
        assert b"Evaluation report" in sent
        assert (b"data:image" in sent) == send_images
        assert any(image.name.encode() in sent for image in digits.glob("*/*/*")) == send_images
        assert sys.prefix.encode() not in sent and b"numpy==" not in sent
    assert not offline.run.host and not offline.run.git.commit


class Server(http.server.BaseHTTPRequestHandler):
    """Just enough of MLflow's to begin a run, and a fault."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault, code = self.server.fault, 200
        if fault == "hanging":
            return self.server.is_over.wait()
        if fault == "hanging upload" and self.command == "PUT":
            return self.server.is_over.wait()
        failing = {"midway": b"total_loss", "settings": b"train.seed", "upload": b"<h1>"}
        if fault == "refusing" or (fault in failing and failing[fault] in body):
            code = 401 if fault == "refusing" else 500
        if self.path.endswith("runs/update"):
            self.server.status = json.loads(body)["status"]
        files = f"http://127.0.0.1:{self.server.server_port}/api/2.0/mlflow-artifacts/artifacts/a"
        info = {"run_id": "a", "artifact_uri": files, "lifecycle_stage": "active"}
        answer = {"experiment": {"experiment_id": "1"}, "run": {"info": info}}
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() if code == 200 else b"No")

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        *[("down", "refused"), ("hanging", "not finished"), ("refusing", "401")],
        *[("settings", "500"), ("midway", "500"), ("upload", "500")],
        ("hanging upload", "not finished"),
    ],
)
def test_a_failing_server_costs_one_warning_and_no_secret(run, monkeypatch, fault, cause):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server)
    server.fault, server.is_over, server.status = fault, threading.Event(), None
    with server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1] if fault == "down" else server.server_port
        call = f"_target_: classifiers.engine.trackers.MLflow, uri: 'http://ada:s3cret@127.0.0.1:{port}'"
        timeout = {"hanging": 5, "hanging upload": 20}.get(fault, 60)
        override = f"train.trackers=[{{{call}, timeout: {timeout}}}]"
        monkeypatch.setattr(sys, "argv", ["classifiers", override])
        children = psutil.Process().children()
        try:
            run.train(override, "train.max_iter=5")
            assert psutil.Process().children() == children
        finally:
            server.is_over.set()
            server.shutdown()
    (warning,) = (line for line in run.output.splitlines() if "Tracking with" in line)
    assert cause in warning and run.checkpoint()["status"] == "finished"
    assert ("Tracking:" in run.output) == (fault in ("midway", "upload", "hanging upload"))
    assert server.status == (None if fault in ("down", "hanging", "refusing") else "FINISHED")
    assert "s3cret" not in run.output
    assert not [file for file in run.folder.iterdir() if b"s3cret" in file.read_bytes()]
