"""Divides a model's output into reasoning, text and tool calls, as it arrives."""

from typing import NamedTuple

from turbo.text.calls import Call, Calls
from turbo.text.cursor import SPACE, Cursor, Reading, Sink
from turbo.text.json_call import read_json_call
from turbo.text.reasoning import END_THINK, THINK, Thinking
from turbo.text.tools import QWEN, ToolUse, marks_of
from turbo.text.xml_call import FUNCTION, read_xml_call


class Shape(NamedTuple):
    """What a reply may hold."""

    thinking: Thinking = Thinking.OFF
    split: bool = False  # reasoning is taken out of the text
    tools: ToolUse | None = None
    formatted: bool = False  # it is either calls or text in a response_format, in which a mark is only text

    @property
    def needs_parser(self) -> bool:
        return bool(self.tools) or (self.split and self.thinking is not Thinking.OFF)

    @property
    def marks(self) -> list[str]:
        """What the parser must see, even if it is a special token."""
        reasoning = [] if self.thinking is Thinking.OFF else [THINK, END_THINK]
        return reasoning + (marks_of(self.tools.style) if self.tools else [])


class Parts(NamedTuple):
    reasoning: str
    text: str
    calls: list[Call]


class ReplyParser:
    """It never raises, and its result does not depend on how the output was split.

    What looks like a call stays text until it has shown a name and the start of its arguments.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._reasoning, self._text, self._calls = _Trimmed(), _Trimmed(), Calls()
        self.in_reasoning = shape.thinking is Thinking.OPEN
        self.done = False  # the one call that was allowed has been made
        self._steps = self._read()

    @property
    def made_calls(self) -> bool:
        """There were some, and none was cut off."""
        return self._calls.count > 0 and not self._calls.open

    def push(self, piece: str) -> None:
        if not self.done:
            self._cursor.feed(piece)
            next(self._steps, None)

    def finish(self) -> None:
        self._cursor.ended = True
        next(self._steps, None)

    def take(self) -> Parts:
        return Parts(self._reasoning.take(), self._text.take(), self._calls.take())

    def _read(self) -> Reading[None]:
        if self._shape.thinking is not Thinking.OFF:
            yield from self._read_reasoning()
        if self._shape.tools:
            yield from self._read_calls(self._shape.tools)
        if not self._calls.count:
            self._text.stop_trimming()
        if not self.done:
            yield from self._cursor.pour(self._text.write)

    def _read_reasoning(self) -> Reading[None]:
        cursor, split = self._cursor, self._shape.split
        space = yield from cursor.space()
        opener = yield from cursor.take(THINK)
        self.in_reasoning |= bool(opener)
        if not (split and self.in_reasoning):
            self._text.write(space + opener)
        if not self.in_reasoning:
            return

        sink: Sink = self._text.write
        if split:
            sink = self._reasoning.write
            yield from cursor.space()
        if not (yield from cursor.pour(sink, END_THINK)):
            return
        yield from cursor.take(END_THINK)
        self.in_reasoning = False
        if split:
            yield from cursor.take("\n\n", "\n")
        else:
            sink(END_THINK)

    def _read_calls(self, tools: ToolUse) -> Reading[None]:
        cursor, style = self._cursor, tools.style
        # Qwen's coding models sometimes leave out the opener.
        openers = (style.opener, FUNCTION) if style.opener == QWEN.opener else (style.opener,)
        leading = True  # there have been only calls so far
        while not self.done:
            if leading:
                self._text.write((yield from cursor.space()))
                leading = bool((yield from cursor.peek(*openers, *(["{"] if style.bare else []))))
            if not leading and (self._shape.formatted or not (yield from cursor.pour(self._text.write, *openers))):
                break
            leading &= yield from self._read_call(tools)

    def _read_call(self, tools: ToolUse) -> Reading[bool]:
        cursor, calls, style = self._cursor, self._calls, tools.style
        count, stray = calls.count, ""
        cursor.start_recording()
        announced = bool((yield from cursor.take(style.opener)))
        yield from cursor.space()
        if (yield from cursor.peek(FUNCTION)):
            stray = yield from read_xml_call(cursor, calls, tools.functions, announced=announced)
        else:
            yield from read_json_call(cursor, calls, style.closer, None if announced else tools.functions)
        read = cursor.stop_recording()
        if calls.count == count:
            self._text.write(read)
            return False

        self._text.write(stray)
        self._text.drop_leading_space()
        if tools.single and not calls.open:
            self.done = True
            return True
        space = yield from cursor.space()
        if not (yield from cursor.take(style.closer, *([";"] if style.bare else []))):
            self._text.write(space)
        return True


class _Trimmed:
    """Gathers text. Space at the end is held back until more text follows it."""

    def __init__(self) -> None:
        self._trims = True
        self._ready: list[str] = []
        self._held: list[str] = []
        self._empty = True
        self._strips = False

    def write(self, text: str) -> None:
        if self._strips and self._empty:
            text = text.lstrip(SPACE)
        body = text.rstrip(SPACE) if self._trims else text
        if body:
            self._ready += (*self._held, body)
            self._held.clear()
            self._empty = False
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def stop_trimming(self) -> None:
        self._trims = False
        self._ready += self._held
        self._held.clear()

    def drop_leading_space(self) -> None:
        self._strips = True
        if self._empty:
            self._held.clear()

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)
