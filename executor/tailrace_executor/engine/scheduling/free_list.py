"""The numbers of the free blocks or pages."""


class FreeList:
    """Hands out the numbers below `count`. Those never used go last, since their memory is not yet mapped."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._first_unused = 0
        self._returned: list[int] = []

    @property
    def taken(self) -> int:
        return self._first_unused - len(self._returned)

    @property
    def left(self) -> int:
        return self._count - self.taken

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        assert self._first_unused < self._count
        self._first_unused += 1
        return self._first_unused - 1

    def give_back(self, number: int) -> None:
        self._returned.append(number)
