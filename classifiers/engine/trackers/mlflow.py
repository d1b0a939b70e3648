"""Sends a run to MLflow."""

import os
import re
import time

from classifiers.engine.trackers.tracker import TIMEOUT, Row, Status, TrackedRun, Tracker

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_KEY_TAG = "classifiers_run"


class MLflow(Tracker):
    """
    Args:
        uri: by default MLFLOW_TRACKING_URI, or else `mlflow.db` in the current folder.
        experiment: by default that of MLFLOW_EXPERIMENT_NAME or _ID, or else `classifiers`.
        name: by default the output folder's.
        send_images: upload the report with its images and their file names.
    """

    package, requirements = "mlflow", "mlflow-skinny sqlalchemy alembic"

    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: dict[str, str] | None = None,
        timeout: float = TIMEOUT,
        send_images: bool = False,
    ) -> None:
        self.uri, self.experiment, self.name, self.timeout = uri, experiment, name, timeout
        self.tags = {str(key): str(value) for key, value in (tags or {}).items()}
        self.send_images = send_images

    def open(self, run: TrackedRun) -> str:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        client = self._client = MlflowClient(self.uri)
        experiment = self._experiment_id()
        tags = self.tags | {_KEY_TAG: run.key, "job_type": run.kind}
        tags |= {"group": run.group} if run.group else {}
        existing = client.search_runs([experiment], f"tags.{_KEY_TAG} = '{run.key}'")
        tracked = (
            existing[0]
            if existing
            else client.create_run(experiment, None, tags, run.name(self.name))
        )
        self._id, self._step = tracked.info.run_id, 0
        if existing:
            client.update_run(self._id, "RUNNING")
        self.has_run = True
        self._sent = {
            (name, point.step)
            for name in tracked.data.metrics
            for point in client.get_metric_history(self._id, name)
        }
        # MLflow cuts long values, and lets no parameter change.
        settings = {_legal(key): str(value)[:500] for key, value in run.settings.items()}
        old = tracked.data.params
        for key, value in settings.items():
            if old.get(key, value) != value or f"changed.{key}" in tracked.data.tags:
                tags[f"changed.{key}"] = value
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in old],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        return f"run {self._id} in {client.tracking_uri}"

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        name = name or "classifiers"
        if existing := self._client.get_experiment_by_name(name):
            return existing.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if existing := self._client.get_experiment_by_name(
                name
            ):  # another job has just made it
                return existing.experiment_id
            raise

    def write(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        now, points = int(time.time() * 1000), []
        for row in rows:
            self._step = int(row["iteration"])
            for name, value in row.items():
                if name != "iteration" and (_legal(name), self._step) not in self._sent:
                    points.append(Metric(_legal(name), value, now, self._step))
        self._client.log_batch(self._id, points)

    def write_results(self, scores: Row, report: str | None) -> None:
        self.write([scores | {"iteration": self._step}])
        if report:
            self._client.log_text(self._id, report, "report.html")

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])

    def mark_ended(self, status: Status) -> None:
        """MLflow still takes metrics and files for a run that has ended."""
        self.close(status)


def _legal(name: str) -> str:
    """MLflow refuses a whole batch for one name with other signs, or that is no plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:240]
