"""turbo and llama.cpp on the CPU, behind one interface. Both take token ids, decode greedily and cache in fp16."""

import ctypes
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

import turbo

STREAMS, CHUNK, DEPTH, MOST_NEW = 16, 512, 4096, 256
# A prompt may start with these. Each engine computes them once, and is not timed for that.
HISTORY = np.random.default_rng(0).integers(256, 30000, DEPTH).tolist()


class Turbo:
    def __init__(self, folder: Path, threads: int) -> None:
        sizes = {"session_len": DEPTH + MOST_NEW, "max_batch_size": STREAMS, "cache_tokens": 3 * DEPTH}
        self._engine = turbo.Engine(folder, device="cpu", threads=threads, **sizes)
        self.name = f"turbo ({self._engine.stats().backend})"
        self.logits, self.close = self._engine.logits, self._engine.close

    def seconds(self, prompts: list[list[int]], new: int) -> float:
        start = time.perf_counter()
        replies = self._engine.infer(prompts, max_new_tokens=new, ignore_eos=True)
        seconds = time.perf_counter() - start
        if any(reply.generate_token_len != new for reply in replies):
            raise SystemExit(f"turbo did not make {new} tokens: {replies[0].error_message}")
        if len(prompts[0]) > DEPTH and replies[0].cached_tokens < DEPTH:
            return self.seconds(prompts, new)
        return seconds


class LlamaCpp:
    """Drives the C library, with its default settings, so that Python adds only one call a step."""

    name = "llama.cpp"

    def __init__(self, gguf: Path, threads: int, history_file: Path) -> None:
        """`history_file` keeps the cache of HISTORY, which serves every quantisation of a model and later runs."""
        self._api, self._history_file = llama_api(), history_file
        self._model = self._api.llama_model_load_from_file(bytes(gguf), self._api.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {gguf}")
        self._vocabulary = self._api.llama_vocab_n_tokens(self._api.llama_model_get_vocab(self._model))
        self._alone, self._batched = self._context(1, DEPTH + MOST_NEW, threads), self._context(STREAMS, 256, threads)
        self._batch = self._api.llama_batch_init(CHUNK, 0, 1)

    def seconds(self, prompts: list[list[int]], new: int) -> float:
        context = self._cleared(self._alone if len(prompts) == 1 else self._batched)
        first = DEPTH if len(prompts[0]) > DEPTH else 0
        if first:
            self._recall_history()
        start, length = time.perf_counter(), len(prompts[0])
        chosen = self._step(context, [prompt[first:] for prompt in prompts], first).argmax(axis=1)
        for position in range(length, length + new - 1):
            chosen = self._step(context, chosen[:, None].tolist(), position).argmax(axis=1)
        return time.perf_counter() - start

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._step(self._cleared(self._alone), [ids], 0, every_token=True).copy()

    def close(self) -> None:
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._alone)
        self._api.llama_free(self._batched)
        self._api.llama_model_free(self._model)

    def _context(self, sequences: int, length: int, threads: int) -> Any:
        settings = self._api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = sequences, sequences * length
        settings.n_threads = settings.n_threads_batch = threads
        return self._api.llama_init_from_model(self._model, settings)

    def _cleared(self, context: Any) -> Any:
        self._api.llama_memory_clear(self._api.llama_get_memory(context), False)
        return context

    def _recall_history(self) -> None:
        path, ids, count = bytes(self._history_file), (ctypes.c_int32 * DEPTH)(*HISTORY), ctypes.c_size_t()
        if not self._history_file.exists():
            for first in range(0, DEPTH, CHUNK):
                self._step(self._alone, [HISTORY[first : first + CHUNK]], first)
            self._api.llama_state_seq_save_file(self._alone, path, 0, ids, DEPTH)
        elif not self._api.llama_state_seq_load_file(self._alone, path, 0, ids, DEPTH, ctypes.byref(count)):
            raise SystemExit(f"llama.cpp cannot load {self._history_file}: delete it")

    def _step(self, context: Any, sequences: list[list[int]], position: int, every_token: bool = False) -> np.ndarray:
        """The logits after each sequence's last token, or after every one."""
        batch, index = self._batch, 0
        for sequence, ids in enumerate(sequences):
            for offset, token in enumerate(ids):
                batch.token[index], batch.pos[index] = token, position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = every_token or offset == len(ids) - 1
                index += 1
        batch.n_tokens = index
        if status := self._api.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        shape = (index if every_token else len(sequences), self._vocabulary)
        return np.ctypeslib.as_array(self._api.llama_get_logits(context), shape)


def llama_api() -> Any:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


def llama_features() -> str:
    return ", ".join(re.findall(r"(\w+) = 1", llama_api().llama_print_system_info().decode()))


def quantize_gguf(source: Path, target: Path, kind: str) -> None:
    api = llama_api()
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot make {target}")
