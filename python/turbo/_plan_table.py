"""The memory plan as a table, for the engine's log and for `turbo plan` alike."""

from collections.abc import Sequence

from turbo import _core
from turbo._cards import GIB, MIB
from turbo._room import Part, Room, Share

_TYPICAL_REQUEST = 8000  # tokens
_BAR_WIDTH = 20


def table(plan: _core.Plan, room: Room) -> str:
    card = room.description.kind == _core.BackendKind.cuda
    shares = [room.shares[stage.tightest_rank] for stage in plan.stages]
    columns = [[*share.held, *_parts(plan, stage, card)] for share, stage in zip(shares, plan.stages, strict=True)]
    lines = _with_bars(plan, shares[0], columns[0]) if len(shares) == 1 else _by_stage(plan, shares, columns)

    host = []
    if embeddings := plan.tp * sum(stage.host_embedding_bytes for stage in plan.stages):
        host.append(f"{_size(embeddings)} pinned for the input embedding")
    if card:
        host.append(f"{_size(sum(stage.staging_bytes for stage in plan.stages))} pinned for steps")
    lines.append(f"Host memory: {', '.join([*host, f'about {_size(plan.loading_bytes)} more while loading'])}")
    if plan.fits:
        lines.append(f"Longest context: {plan.session_len:,} tokens")
        lines.append(f"Requests of {_TYPICAL_REQUEST:,} tokens at once: {plan.requests_at_once(_TYPICAL_REQUEST)}")
    else:
        lines.append("It does not fit: this is the smallest plan that the settings allow.")
    return "\n".join(line.rstrip() for line in lines)


def layout_table(layouts: Sequence[tuple[str, _core.Plan]]) -> str:
    """Other ways to use the cards, each with its flags."""
    rows = [("Other layouts", "Layers", "Longest context", f"Requests of {_TYPICAL_REQUEST:,}")]
    for flags, plan in layouts:
        layers = " + ".join(str(stage.layers) for stage in plan.stages)
        rows.append((f"  {flags}", layers, f"{plan.session_len:,}", str(plan.requests_at_once(_TYPICAL_REQUEST))))
    return "\n".join(_aligned(rows))


def _with_bars(plan: _core.Plan, share: Share, parts: list[Part]) -> list[str]:
    needed = sum(part.bytes for part in parts)
    ranks = f", for each of {plan.tp} ranks" if plan.tp > 1 else ""
    lines = [f"Memory plan on {share.name} ({_size(share.total_bytes)}){ranks}"]
    for name, size, remark in parts:
        bar = "#" * round(_BAR_WIDTH * size / max(share.total_bytes, needed, 1))
        if size or _is_held(name, [share]):
            lines.append(f"  {name:<16}{_size(size):>11}  {bar:<{_BAR_WIDTH}}  {remark}")
    limit = f"gpu_memory allows turbo {_size(plan.device_bytes)}" if plan.device_bytes < share.free_bytes else ""
    return [*lines, f"  {'Total':<16}{_size(needed):>11}  {'':<{_BAR_WIDTH}}  {limit}"]


def _by_stage(plan: _core.Plan, shares: list[Share], columns: list[list[Part]]) -> list[str]:
    """A column for each stage."""
    layers = (f"{stage.first_layer}-{stage.first_layer + stage.layers - 1}" for stage in plan.stages)
    rows, remarks = [("", *(share.name for share in shares)), ("Layers", *layers)], ["", ""]
    for parts in zip(*columns, strict=True):
        if any(part.bytes for part in parts) or _is_held(parts[0].name, shares):
            rows.append((parts[0].name, *(_size(part.bytes) if part.bytes else "" for part in parts)))
            remarks.append(next((part.remark for part in parts if part.remark and part.bytes), parts[0].remark))
    rows.append(("Total", *(_size(sum(part.bytes for part in parts)) for parts in columns)))
    rows.append(("Of", *(_size(share.total_bytes) for share in shares)))
    if any(stage.device_bytes < share.free_bytes for stage, share in zip(plan.stages, shares, strict=True)):
        rows.append(("gpu_memory allows", *(_size(stage.device_bytes) for stage in plan.stages)))
    remarks += [""] * (len(rows) - len(remarks))
    ranks = f", for each of a stage's {plan.tp} ranks" if plan.tp > 1 else ""
    lines = (f"  {line}  {remark}" for line, remark in zip(_aligned(rows), remarks, strict=True))
    return [f"Memory plan in {len(shares)} stages{ranks}", *lines]


def _is_held(name: str, shares: list[Share]) -> bool:
    """Such a row is shown even if it is empty, since its remark may say that its size is not known."""
    return any(part.name == name for share in shares for part in share.held)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def _parts(plan: _core.Plan, stage: _core.StagePlan, card: bool) -> list[Part]:
    """Sizes are the stage's. What a token or a state takes is over all the stages."""
    token_bytes = sum(each.kv_bytes_per_token for each in plan.stages)
    cache = f"{max(plan.cache_tokens, 0):,} tokens at {_size(token_bytes)} ({plan.kv_bits}-bit KV)"
    if state_bytes := sum(each.state_bytes_per_sequence for each in plan.stages):
        cache += f", and a state of {_size(state_bytes)} a request"
    steps = f"{plan.prefill_chunk:,} prompt tokens a step, and logits for a batch of {plan.max_batch_size:,}"
    if plan.most_drafts:
        steps += f" (drafts: {plan.most_drafts})"
    weights = stage.weights_bytes - stage.encoder_weights_bytes - stage.mtp_weights_bytes
    workspace = stage.workspace_bytes - stage.encoder_workspace_bytes + (0 if card else stage.staging_bytes)
    encoder = f"{_size(stage.encoder_weights_bytes)} of weights, and room for {plan.max_tile_tokens:,} tokens a tile"
    return [
        Part("Weights", weights, "without the input embedding" if stage.host_embedding_bytes else ""),
        Part("MTP head", stage.mtp_weights_bytes, "its weights, and any 4-bit copy of the output head"),
        Part("Workspace", workspace, steps),
        Part("Vision encoder", stage.encoder_weights_bytes + stage.encoder_workspace_bytes, encoder),
        Part("Cache", stage.cache_bytes, cache),
        Part("CUDA graphs", stage.driver_bytes, "estimate, with what else the driver takes later"),
        Part("Margin", stage.margin_bytes - stage.driver_bytes, "left free"),
    ]


def _size(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:,.2f} GiB"
    if count >= 100 * MIB:
        return f"{count / MIB:,.0f} MiB"
    return f"{count / MIB:.3g} MiB" if count >= MIB else f"{count / 1024:.4g} KiB"
