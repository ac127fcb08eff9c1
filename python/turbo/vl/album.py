"""The one path of a prompt's images, online and offline: fetched, measured, laid out, and only then decoded."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from turbo import _core
from turbo.config import EngineConfig
from turbo.convert.images import ImageSettings
from turbo.errors import RequestError
from turbo.text.images import Attachment, Spelling, TilePositions
from turbo.vl.families import LAYOUTS
from turbo.vl.layout import Layout
from turbo.vl.limits import Guard
from turbo.vl.originals import Originals
from turbo.vl.parallel import in_parallel


class Intake(NamedTuple):
    """What a loaded model takes."""

    limits: EngineConfig
    settings: ImageSettings | None  # None if it takes no images
    max_tile_tokens: int

    @classmethod
    def planned(cls, limits: EngineConfig, settings: ImageSettings | None, plan: _core.Plan) -> "Intake":
        """A picture that is one tile is scaled to leave a quarter of the context for text."""
        return cls(limits, settings, min(plan.max_tile_tokens, max(plan.session_len * 3 // 4, 1)))


class Album(Originals):
    """A server fetches and lays out the images ahead of the prompt, so those steps may be asked for twice."""

    def __init__(self, intake: Intake, guard: Guard | None = None) -> None:
        super().__init__(intake.limits, guard)
        self._intake = intake
        self._layouts: list[Layout] = []

    @property
    def tokens(self) -> int:
        return sum(layout.tiles * layout.spelling.tile_tokens for layout in self._layouts)

    @property
    def tile_bytes(self) -> int:
        return 3 * sum(layout.pixels for layout in self._layouts)

    def fetch(self, attachments: Sequence[Attachment]) -> Future[None] | None:
        if attachments and not self._intake.settings:
            first, left_out = attachments[0], self._limits.language_model_only
            reason = (
                "--language-model-only turns images off" if left_out else "it was loaded with no encoder for images"
            )
            raise RequestError(
                f"{first.where} has the type {first.kind!r}, and turbo supports only text with this model: {reason}"
            )
        return super().fetch(attachments)

    def lay_out(self, attachments: Sequence[Attachment]) -> list[Spelling]:
        if attachments and not self._layouts:
            self.fetch(attachments)
            self.open(attachments)
            settings, most = self._intake.settings, self._intake.max_tile_tokens
            assert settings
            for number, (attachment, size) in enumerate(zip(attachments, self.sizes, strict=True)):
                with self.naming(number):
                    self._layouts.append(LAYOUTS[settings.family](settings, size, attachment.options, most))
        return [layout.spelling for layout in self._layouts]

    def tiles(self, tile_positions: TilePositions) -> list[_core.Tile]:
        """Only once, as it lets go of the files."""
        for number, layout in enumerate(self._layouts):
            with self.naming(number):
                self.hold(3 * layout.pixels)
        return [tile for number, positions in tile_positions for tile in self._tiles_of(number, positions)]

    def _tiles_of(self, number: int, positions: list[int]) -> list[_core.Tile]:
        from turbo.vl.resize import cut_tiles

        assert self._intake.settings
        cut = cut_tiles(self.decode(number), self._layouts[number], self._intake.settings.resample)
        fields = [(tile.values, position, tile.digest, number) for tile, position in zip(cut, positions, strict=True)]
        return in_parallel(lambda each: _core.Tile(*each), fields)  # each copies its pixels
