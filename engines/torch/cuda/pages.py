"""Which pages of the KV pool each slot holds. Slots share the pages of a common prefix."""

from typing import NamedTuple

from sightserve.engines.runner import CHEAP_TOKENS, Limits

PAGE_TOKENS = 16
SCRATCH_PAGE = 0  # for the tokens that only fill up a recorded step


class PageCopy(NamedTuple):
    target: int
    source: int


class Pages:
    def __init__(self, limits: Limits) -> None:
        # Beyond its tokens, a slot may hold wrong drafts and the rest of its last page.
        self.count = 1 + _pages_for(limits.kv_tokens + (CHEAP_TOKENS + PAGE_TOKENS - 1) * limits.num_slots)
        self.of_slot: list[list[int]] = [[] for _ in range(limits.num_slots)]
        self._free = list(range(self.count - 1, SCRATCH_PAGE, -1))
        self._num_holders = [0] * self.count

    def keep(self, slot: int, source: int, length: int) -> None:
        kept = self.of_slot[source][: _pages_for(length)]
        for page in kept:
            self._num_holders[page] += 1
        for page in self.of_slot[slot]:
            self._release(page)
        self.of_slot[slot] = kept

    def make_writable(self, slot: int, start: int, end: int) -> list[PageCopy]:
        """Gives the slot pages of its own for these positions. Returns what to copy into them first."""
        pages, copies = self.of_slot[slot], []
        for index in range(start // PAGE_TOKENS, _pages_for(end)):
            if index == len(pages):
                pages.append(self._take())
            elif self._num_holders[shared := pages[index]] > 1:
                pages[index] = self._take()
                self._release(shared)
                copies.append(PageCopy(pages[index], shared))
        return copies

    def _take(self) -> int:
        page = self._free.pop()
        self._num_holders[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._num_holders[page] -= 1
        if not self._num_holders[page]:
            self._free.append(page)


def _pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
