"""A real S3 server on loopback: rclone's, which serves a folder and sends no telemetry."""

import contextlib
import os
import shutil
import socket
import subprocess

from tests.helpers import ROOT, free_port, wait_for

KEY, SECRET = "AKIATESTKEY4711", "s3cr3t/of+the4711tests"


class Server:
    """`bucket` is the folder behind `s3://bucket`."""

    def __init__(self, folder):
        self.folder, self.bucket = folder, folder / "buckets/bucket"
        self.bucket.mkdir(parents=True)
        self.address = "127.0.0.1", free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*self.address),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_CONFIG_DIR": str(folder),
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        program = shutil.which("rclone", path=ROOT / ".conda-services/bin")
        assert program, "`make test-services` installs rclone"
        options = ["--addr", "{}:{}".format(*self.address), "--auth-key", f"{KEY},{SECRET}"]
        options += ["--config", "", "--cache-dir", self.folder / "cache", "--dir-cache-time", "0"]
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                [program, "serve", "s3", *options, self.bucket.parent], stderr=log, env={}
            )
        wait_for(self._answers, 30)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.suppress(OSError), socket.create_connection(self.address):
            return True

    def stop(self):
        self.process.kill()
        self.process.wait()
