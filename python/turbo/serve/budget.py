"""A bounded amount of something that open requests share."""

from collections.abc import Iterator
from contextlib import contextmanager

from turbo.serve.errors import overloaded


class Budget:
    """For the event loop's thread alone."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.used = 0
        self._limit = limit
        self._refusal = refusal

    def take(self, amount: int) -> None:
        if self.used + amount > self._limit:
            raise overloaded(self._refusal)
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)
