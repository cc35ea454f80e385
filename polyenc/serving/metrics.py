"""What Prometheus reads at /metrics. No label holds a client's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from polyenc.serving.live_index import LiveIndex


class Metrics:
    def __init__(self, live: LiveIndex) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("polyenc_requests", "Requests to /rank that have ended.", ["status"], registry=registry)
        self.seconds = Histogram("polyenc_request_seconds", "From a request to its answer.", registry=registry)
        self.in_progress = Gauge("polyenc_requests_in_progress", "Waiting, or being ranked.", registry=registry)
        text, sizes = "Contexts in one pass of the model.", [2**power for power in range(9)]
        self.batch_size = Histogram("polyenc_batch_size", text, buckets=sizes, registry=registry)
        text, tenths = "The confidence of each request's best candidate.", [tenth / 10 for tenth in range(1, 10)]
        self.confidence = Histogram("polyenc_top_confidence", text, buckets=tenths, registry=registry)
        candidates = Gauge("polyenc_candidates", "In the index that is served.", registry=registry)
        candidates.set_function(lambda: live.index.candidate_count)
        is_current = Gauge("polyenc_index_is_current", "0 if a new index was refused.", registry=registry)
        is_current.set_function(lambda: live.is_current)
