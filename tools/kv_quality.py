"""Measures how far a KV cache of 8 or 4 bits moves a model's predictions, in turbo and in llama.cpp.

Each engine is compared with its own 16-bit cache, on the CPU. It needs llama.cpp's llama-perplexity, and the same model
as an unquantised GGUF file. It fails if turbo's divergence is the larger.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import turbo

ROOT = Path(__file__).resolve().parents[1]
TEXTS = [ROOT / "python/turbo/convert/calibration.txt", ROOT / "LICENSE"]
PEER_TYPES = {8: "q8_0", 4: "q4_0"}


def in_llama_cpp(args: argparse.Namespace) -> tuple[np.ndarray, dict[int, tuple[float, float]]]:
    """The token ids that it used, as [chunks, context], and for each size the mean divergence and its error."""
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "logits")
        text.write_bytes(b"\n".join(path.read_bytes() for path in args.text))

        def run(cache: str, *more: str) -> str:
            command = [args.llama_perplexity, "-m", args.gguf, "-f", text, "--kl-divergence-base", base, *more]
            command += ["-c", args.context, "-b", args.context, "-t", args.threads, "-ngl", 0, "-fa", "on"]
            command += ["-ctk", cache, "-ctv", cache]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
            return done.stdout + done.stderr

        print(f"llama.cpp, 16 bits: perplexity {found(r'Final estimate: PPL = ([0-9.]+)', run('f16'))[0]:.3f}")
        # The file starts with "_logits_", the context, the vocabulary's size, the number of chunks, and their ids.
        context, _, chunks = np.fromfile(base, np.int32, 3, offset=8)
        ids = np.fromfile(base, np.int32, chunks * context, offset=20).reshape(chunks, context)
        pattern = r"Mean +KLD: +([0-9.]+) \S+ +([0-9.]+)"
        return ids, {bits: found(pattern, run(cache, "--kl-divergence")) for bits, cache in PEER_TYPES.items()}


def found(pattern: str, log: str) -> tuple[float, ...]:
    match = re.search(pattern, log)
    if not match:
        raise SystemExit(f"llama-perplexity printed nothing like {pattern!r}:\n{log[-2000:]}")
    return tuple(map(float, match.groups()))


def in_turbo(args: argparse.Namespace, ids: np.ndarray) -> dict[int, tuple[float, float]]:
    first = args.context // 2  # llama-perplexity scores the second half of each chunk

    def logprobs(bits: int):
        with turbo.Engine(
            args.model, device="cpu", threads=args.threads, session_len=2 * args.context, quant_policy=bits
        ) as engine:
            for chunk in ids:
                logits = engine.logits(chunk.tolist())[first:-1]
                logits -= logits.max(axis=1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)

    base = list(logprobs(0))
    chosen = [rows[np.arange(len(rows)), chunk[first + 1 :]] for rows, chunk in zip(base, ids, strict=True)]
    print(f"turbo, 16 bits: perplexity {np.exp(-np.mean(chosen)):.3f}, over {np.size(chosen)} tokens")
    results = {}
    for bits in PEER_TYPES:
        pairs = zip(base, logprobs(bits), strict=True)
        divergences = np.concatenate([(np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64) for p, q in pairs])
        results[bits] = divergences.mean(), divergences.std() / np.sqrt(len(divergences))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--text", type=Path, nargs="+", default=TEXTS)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    ids, theirs = in_llama_cpp(args)
    ours = in_turbo(args, ids)
    for bits, cache in PEER_TYPES.items():
        shown = ["{:.6f} +- {:.6f}".format(*results[bits]) for results in (ours, theirs)]
        print(f"KL divergence with {bits} bits: turbo {shown[0]}, llama.cpp's {cache} {shown[1]}")
    sys.exit(any(ours[bits][0] > theirs[bits][0] for bits in PEER_TYPES))


if __name__ == "__main__":
    main()
