"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.seconds = Histogram(
            "uniperceiver_request_seconds", "From arrival to end.", ["route", "status"], registry=own, buckets=_SECONDS
        )
        self.accepted = Gauge("uniperceiver_requests_accepted", "Requests that wait or run.", registry=own)
        self.running = Gauge("uniperceiver_replies_running", "Replies in the batch.", registry=own)
        self.tokens = Counter("uniperceiver_tokens", "Of prompts and of replies.", ["task", "kind"], registry=own)
