"""Prometheus metrics, under LMDeploy's names and labels."""

import time
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from turbo._reply import Response
from turbo.engine import Engine

_OUTCOMES = {"abort": "CANCEL", "error": "INTERNAL_ENGINE_ERROR"}  # and FINISH for the rest


def _steps(low: float, high: float) -> list[float]:
    """1, 2, 5, 10, 20 and so on, as far as they lie between the two."""
    steps = (float(f"{digit}e{power}") for power in range(-3, 9) for digit in (1, 2, 5))
    return [step for step in steps if low <= step <= high]


class Metrics:
    def __init__(self, model_name: str, engine: Engine, open_replies: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "engine": "0"}
        self.succeeded = self.failed = self.in_engine = 0
        self.prompt_total = self.cached_total = 0
        ProcessCollector(registry=self.registry)

        stats, plan = engine.stats, engine._runtime.plan
        config = {"backend": stats().backend, "session_len": plan.session_len, "max_batch_size": plan.max_batch_size}
        info = Info("lmdeploy:backend_config", "How the engine runs.", registry=self.registry)
        info.info({name: str(value) for name, value in config.items()})

        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "lmdeploy:num_requests_running": ("Requests in the batch.", lambda: stats().running),
            "lmdeploy:num_requests_waiting": ("Requests in the engine's queue.", lambda: stats().waiting),
            "lmdeploy:num_api_requests_routed": ("Requests in the engine.", lambda: self.in_engine),
            "lmdeploy:num_api_requests_waiting": ("Others that are open.", lambda: open_replies() - self.in_engine),
            "lmdeploy:num_requests_succeeded": ("Requests that were answered.", lambda: self.succeeded),
            "lmdeploy:num_requests_failed": ("Requests that failed or were cancelled.", lambda: self.failed),
            "lmdeploy:gpu_cache_usage_perc": (
                "The share of the KV cache that requests hold, from 0 to 1.",
                lambda: (now := stats()).pages_in_use / now.pages_total,
            ),
            "lmdeploy:prefix_cache_hit_rate": (
                "The share of all prompt tokens that came from the cache.",
                lambda: self.cached_total / max(self.prompt_total, 1),
            ),
            "lmdeploy:spec_decode_mean_accept_rate": (
                "The share of all drafts that were accepted.",
                lambda: (now := stats()).accepted_tokens / max(now.drafted_tokens, 1),
            ),
            "turbo:cache_pages": ("Pages in the KV cache.", lambda: stats().pages_total),
            "turbo:cache_pages_in_use": ("Pages that requests hold.", lambda: stats().pages_in_use),
            "turbo:cache_pages_cached": ("Pages kept for their prefix.", lambda: stats().pages_cached),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, self._labels, registry=self.registry).labels(**self._labels).set_function(read)

        self._stats = stats
        self._totals = {  # by the field of the engine's stats
            "preemptions": self._counter("num_preemptions", "Times that a request gave up its pages."),
            "drafted_tokens": self._counter("spec_decode_num_draft_tokens", "Drafts that steps have verified."),
            "accepted_tokens": self._counter("spec_decode_num_accepted_tokens", "Drafts that were accepted."),
            "encoded_tiles": self._counter("encoded_tiles", "Tiles that the vision encoder has run.", "turbo"),
        }
        self._seen = dict.fromkeys(self._totals, 0)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = self._counter("cached_tokens", "Tokens of prompts that came from the cache.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens of replies.")
        labels = [*self._labels, "finished_reason"]
        ends = Counter("lmdeploy:request_success", "Requests, by how they ended.", labels, registry=self.registry)
        self.ends = {
            outcome: ends.labels(*self._labels.values(), f"ResponseType.{outcome}")
            for outcome in ("FINISH", *_OUTCOMES.values())
        }

        tokens, short, long = _steps(1, 3 * plan.session_len), _steps(0.001, 50), _steps(0.005, 5000)
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.", long)
        self.per_token = self._histogram("time_per_output_token_seconds", "Between tokens.", short)
        self.per_piece = self._histogram("iter_token_latency", "Between a reply's pieces.", short)
        self.total_time = self._histogram("e2e_request_latency_seconds", "From arrival to the end.", long)
        self.queue_time = self._histogram("request_queue_time_seconds", "From arrival to the batch.", long)
        self.run_time = self._histogram("request_inference_time_seconds", "From the batch to the end.", long)
        self.prefill_time = self._histogram("request_prefill_time_seconds", "From the batch to the first token.", long)
        self.decode_time = self._histogram("request_decode_time_seconds", "From the first token to the end.", long)
        self.prompt_length = self._histogram("request_prompt_tokens", "Tokens in a prompt.", tokens)
        self.cached_length = self._histogram("request_cached_tokens", "Cached tokens in a prompt.", tokens)
        self.reply_length = self._histogram("request_generation_tokens", "Tokens in a reply.", tokens)
        self.piece_length = self._histogram(
            "iteration_tokens_total", "Tokens in a piece, and in its prompt if it is the first.", tokens
        )
        self.hit_ratio = self._histogram("request_cache_hit_ratio", "Their share.", [i / 10 for i in range(11)])

    def refresh(self) -> None:
        """Before a scrape."""
        now = self._stats()
        for name, counter in self._totals.items():
            counter.inc(getattr(now, name) - self._seen[name])
            self._seen[name] = getattr(now, name)

    def _counter(self, name: str, meaning: str, prefix: str = "lmdeploy") -> Counter:
        return Counter(f"{prefix}:{name}", meaning, self._labels, registry=self.registry).labels(**self._labels)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        histogram = Histogram(f"lmdeploy:{name}", meaning, self._labels, registry=self.registry, buckets=buckets)
        return histogram.labels(**self._labels)


class ReplyMeter:
    """Follows one reply. Its times are time.monotonic()'s, and 0 until they have come."""

    def __init__(self, metrics: Metrics, arrived: float, input_tokens: int) -> None:
        self.latest = Response(input_token_len=input_tokens)
        self.first_token = 0.0
        self._metrics, self._arrived = metrics, arrived
        self._submitted = self._admitted = self._last_token = 0.0

    def submitted(self) -> None:
        self._submitted = time.monotonic()
        self._metrics.in_engine += 1

    def add(self, piece: Response, queued_seconds: float = 0.0) -> None:
        metrics, now, tokens = self._metrics, time.monotonic(), len(piece.token_ids)
        self.latest = piece
        if not self.first_token and piece.finish_reason not in _OUTCOMES:
            self.first_token, self._admitted = now, min(now, self._submitted + queued_seconds)
            self._count_prompt(piece)
            metrics.piece_length.observe(piece.input_token_len + tokens)
        elif tokens:
            metrics.piece_length.observe(tokens)
            metrics.per_piece.observe(now - self._last_token)
            metrics.per_token.observe((now - self._last_token) / tokens)
        self._last_token = now
        metrics.generation_tokens.inc(tokens)
        if piece.finish_reason:
            self._count_end(piece, now)

    def _count_prompt(self, piece: Response) -> None:
        metrics, prompt, cached = self._metrics, piece.input_token_len, piece.cached_tokens
        metrics.prompt_total += prompt
        metrics.cached_total += cached
        metrics.prompt_tokens.inc(prompt)
        metrics.cached_tokens.inc(cached)
        metrics.prompt_length.observe(prompt)
        metrics.cached_length.observe(cached)
        metrics.hit_ratio.observe(cached / prompt)
        metrics.first_token.observe(self.first_token - self._arrived)
        metrics.queue_time.observe(self._admitted - self._arrived)
        metrics.prefill_time.observe(self.first_token - self._admitted)

    def _count_end(self, piece: Response, now: float) -> None:
        metrics = self._metrics
        metrics.in_engine -= bool(self._submitted)
        metrics.ends[_OUTCOMES.get(piece.finish_reason or "", "FINISH")].inc()
        if piece.finish_reason in _OUTCOMES:
            metrics.failed += 1
            return
        metrics.succeeded += 1
        metrics.reply_length.observe(piece.generate_token_len)
        metrics.total_time.observe(now - self._arrived)
        metrics.run_time.observe(now - self._admitted)
        metrics.decode_time.observe(now - self.first_token)
