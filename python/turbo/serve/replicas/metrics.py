"""The replicas' metrics as one page, with the front's own."""

from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from turbo.serve.replicas.fleet import Fleet


def own_metrics(fleet: Fleet) -> list[Metric]:
    up = GaugeMetricFamily("turbo:replica_up", "Whether the replica takes requests.", labels=["replica"])
    restarts = CounterMetricFamily("turbo:replica_restarts", "Times that it has been replaced.", labels=["replica"])
    for replica in fleet.replicas:
        up.add_metric([str(replica.number)], replica.up)
        restarts.add_metric([str(replica.number)], max(replica.starts - 1, 0))
    retries = CounterMetricFamily("turbo:request_retries", "Times that a request was sent again.", fleet.retries)
    return [up, restarts, retries]


def merged(pages: Mapping[int, bytes], own: Iterable[Metric]) -> bytes:
    """`pages` are by replica. The format wants all the samples of one name together."""
    families = {family.name: family for family in own}
    for number, page in pages.items():
        for family in text_string_to_metric_families(page.decode()):
            whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                whole.add_sample(sample.name, {**sample.labels, "replica": str(number)}, sample.value)

    class Families(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    registry = CollectorRegistry()
    registry.register(Families())
    return generate_latest(registry)
