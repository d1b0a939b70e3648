"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "classifiers_requests", "Requests to /predict.", ["status"], registry=registry
        )
        self.images = Counter(
            "classifiers_images", "Images: ok, unknown or error.", ["outcome"], registry=registry
        )
        self.seconds = Histogram(
            "classifiers_request_seconds", "The time of an admitted request.", registry=registry
        )
        self.batch_size = Histogram(
            "classifiers_batch_size",
            "The images in a forward pass.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self.queue = Gauge(
            "classifiers_queue", "The requests that are being handled.", registry=registry
        )
