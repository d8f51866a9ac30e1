"""Prometheus metrics. Counters are read at scrape time, so an evicted camera leaves no series behind."""

import time
from collections.abc import Iterator, Sequence
from typing import get_args

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fewsight.core.events import Direction
from fewsight.core.messages import CameraStatus
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.camera_registry import OVER_BUDGET, STALE, CameraRegistry
from fewsight.server.delivery import ResultDispatcher
from fewsight.server.event_service import EventService
from fewsight.sinks.base import Sink
from fewsight.utils.histogram import BUCKET_BOUNDS_S, DurationHistogram


class MetricsCollector(Collector):
    def __init__(
        self,
        pipeline: Pipeline,
        cameras: CameraRegistry,
        dispatcher: ResultDispatcher,
        events: EventService,
        sinks: Sequence[Sink],
    ) -> None:
        self._pipeline, self._cameras, self._dispatcher, self._sinks = pipeline, cameras, dispatcher, sinks
        self._events = events
        self._registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector("fewsight", registry=self._registry)
        self._registry.register(self)

    def render_text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_durations()
        yield from self._collect_cameras()
        yield from self._collect_sinks()
        yield from self._collect_event_store()
        yield self._collect_crossings()
        yield self._collect_anomalies()
        embedder, classifiers = self._pipeline.embedder, self._pipeline.classifiers
        model = {"provider": embedder.backend.name, "model": embedder.origin}
        yield InfoMetricFamily("fewsight_model", "The embedding model and its execution provider.", model)
        yield GaugeMetricFamily("fewsight_gallery_classes", "Loaded classes.", len(classifiers.get_gallery().labels))
        is_stale = bool(classifiers.load_error)
        yield GaugeMetricFamily("fewsight_gallery_stale", "1 while the gallery cannot be loaded.", is_stale)

    def _collect_durations(self) -> Iterator[Metric]:
        latency = HistogramMetricFamily("fewsight_latency_seconds", "From a frame's arrival to its result.")
        _add_histogram(latency, [], self._dispatcher.latencies)
        steps = HistogramMetricFamily("fewsight_stage_seconds", "One batch in one stage.", labels=["stage"])
        for name, histogram in self._pipeline.step_durations.items():
            _add_histogram(steps, [name], histogram)
        yield from (latency, steps)

    def _collect_cameras(self) -> Iterator[Metric]:
        def create_counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"fewsight_{name}", description, labels=["camera", *labels])

        received = create_counter("frames_received", "Frames that arrived.")
        processed = create_counter("frames_processed", "Frames that got a result, invalid and gated ones included.")
        gated = create_counter("frames_gated", "Processed frames that reused their embeddings.")
        invalid = create_counter("frames_bad", "Processed frames whose result was an error.")
        dropped = create_counter("frames_dropped", "Frames that were not processed.", "reason")
        objects = create_counter("objects", "Objects that appeared.", "verdict")
        status = GaugeMetricFamily("fewsight_camera_status", "1 for the current status.", labels=["camera", "status"])
        duplicate = GaugeMetricFamily("fewsight_camera_duplicate", "1 if two senders share a name.", labels=["camera"])

        unattributed_drops, now = self._cameras.get_unattributed_drops(), time.perf_counter()
        received.add_metric([""], sum(unattributed_drops.values()))
        for reason, count in unattributed_drops.items():
            dropped.add_metric(["", reason], count)
        for name, camera in self._cameras.list_cameras().items():
            counts, current_status = camera.counts, camera.health.get_status(now)
            received.add_metric([name], counts.received)
            processed.add_metric([name], counts.processed)
            gated.add_metric([name], counts.gated)
            invalid.add_metric([name], counts.invalid)
            dropped.add_metric([name, STALE], counts.stale)
            dropped.add_metric([name, OVER_BUDGET], counts.over_budget)
            objects.add_metric([name, "known"], counts.known_objects)
            objects.add_metric([name, "unknown"], counts.unknown_objects)
            for value in get_args(CameraStatus):
                status.add_metric([name, value], value == current_status)
            duplicate.add_metric([name], camera.health.has_duplicate_sender(now))
        yield from (received, processed, gated, invalid, dropped, objects, status, duplicate)

    def _collect_event_store(self) -> Iterator[Metric]:
        store = self._events.describe_store()
        yield GaugeMetricFamily("fewsight_event_store_up", "1 while it can be written.", store["is_up"])
        yield GaugeMetricFamily("fewsight_event_store_bytes", "The size of its events and images.", store["size_bytes"])
        yield GaugeMetricFamily("fewsight_event_store_queued", "Events that wait to be stored.", store["queued"])
        yield CounterMetricFamily("fewsight_event_store_lost", "Events that will never be stored.", store["lost"])
        skipped_count = self._events.writer.skipped_snapshot_count
        yield CounterMetricFamily("fewsight_snapshots_skipped", "Snapshots that a slow disk cost.", skipped_count)

    def _collect_crossings(self) -> Metric:
        """A line's series exist from the start, so that a rate includes its first crossing."""
        labels = ["camera", "line", "direction"]
        crossings = CounterMetricFamily("fewsight_crossings", "Objects that crossed a counting line.", labels=labels)
        zeros = {
            (self._dispatcher.stations.get_station_name(name) or name, line, direction): 0
            for name, camera in self._pipeline.settings.cameras.items()
            for line in camera.lines
            for direction in get_args(Direction)
        }
        for label_values, count in (zeros | dict(self._events.crossing_counts)).items():
            crossings.add_metric(label_values, count)
        return crossings

    def _collect_anomalies(self) -> Metric:
        anomalies = CounterMetricFamily("fewsight_anomalies", "Anomalous objects that left.", labels=["camera"])
        cameras, get_station_name = self._cameras.list_cameras(), self._dispatcher.stations.get_station_name
        inspected = {
            get_station_name(name) or name for name, camera in cameras.items() if camera.stream.inspection_size
        }
        for name in sorted(inspected):
            anomalies.add_metric([name], self._events.get_anomaly_count(name))
        return anomalies

    def _collect_sinks(self) -> Iterator[Metric]:
        is_up = GaugeMetricFamily("fewsight_sink_up", "1 if it accepted the last message.", labels=["sink"])
        queued = GaugeMetricFamily("fewsight_sink_queued", "Messages waiting.", labels=["sink"])
        sent = CounterMetricFamily("fewsight_sink_sent", "Messages delivered.", labels=["sink"])
        lost = CounterMetricFamily("fewsight_sink_lost", "Messages dropped.", labels=["sink"])
        for sink in self._sinks:
            is_up.add_metric([sink.name], sink.is_up)
            queued.add_metric([sink.name], sink.queued)
            sent.add_metric([sink.name], sink.sent)
            lost.add_metric([sink.name], sink.lost)
        yield from (is_up, queued, sent, lost)


def _add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: DurationHistogram) -> None:
    buckets = list(zip(map(floatToGoString, BUCKET_BOUNDS_S), histogram.get_cumulative_counts(), strict=True))
    family.add_metric(labels, buckets, histogram.total_s)
