"""What the Messages and Responses APIs share going out: a reply as blocks, each closed before the next opens."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from turbo._reply import Response
from turbo.serve import wire

Event = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


@dataclasses.dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""  # of the function called
    parts: list[str] = dataclasses.field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """For a call, its arguments as the model wrote them."""
        return "".join(self.parts)


class BlockWriter(abc.ABC):
    """Reasoning, then text, then calls. Text that follows a call waits for the end, as the call may still be open."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.latest = Response()  # has the counts, and at last the finish_reason
        self._late_text: list[str] = []

    @abc.abstractmethod
    def opened(self, block: Block) -> Iterator[Event]: ...

    @abc.abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Event]: ...

    @abc.abstractmethod
    def closed(self, block: Block) -> Iterator[Event]: ...

    @abc.abstractmethod
    def body(self) -> dict[str, Any]:
        """The answer so far."""

    def encode(self, events: Iterable[Event]) -> bytes:
        return b"".join(wire.event(event, event["type"]) for event in events)

    def whole(self, replies: list[Response]) -> Any:
        for _ in self._follow(*replies):
            pass
        return self.body()

    def piece(self, piece: Response) -> bytes:
        return self.encode(self._follow(piece))

    def _follow(self, piece: Response) -> Iterator[Event]:
        self.latest = piece
        yield from self._write("reasoning", piece.reasoning_content or "")
        if self._is_in("call"):
            self._late_text.append(piece.text)
        else:
            yield from self._write("text", piece.text)
        for call in piece.tool_calls or ():
            if "id" in call:
                yield from self._open("call", call["id"], call["function"]["name"])
            yield from self._write("call", call["function"]["arguments"])
        if piece.finish_reason:
            yield from self._finish(cut=piece.finish_reason in ("length", "abort"))

    def _finish(self, cut: bool) -> Iterator[Event]:
        yield from self._close(cut)
        late_text = "".join(self._late_text)
        if late_text or not self.blocks:  # clients read the first block without looking
            yield from self._open("text")
            yield from self._write("text", late_text)
            yield from self._close(cut)

    def _is_in(self, kind: Kind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _write(self, kind: Kind, text: str) -> Iterator[Event]:
        if text:
            if not self._is_in(kind):
                yield from self._open(kind)
            self.blocks[-1].parts.append(text)
            yield from self.grew(self.blocks[-1], text)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Event]:
        yield from self._close(cut=False)
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield from self.opened(self.blocks[-1])

    def _close(self, cut: bool) -> Iterator[Event]:
        if self.blocks and self.blocks[-1].status == "in_progress":
            self.blocks[-1].status = "incomplete" if cut else "completed"
            yield from self.closed(self.blocks[-1])
