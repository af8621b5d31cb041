"""Which request holds which page of the KV cache. There are no tensors here.

Nothing depends on a clock or on Python's hash seed, so ranks that make the same calls stay alike.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from specstep.core.feed import Feed


class PagePool:
    """Reference-counted pages, some published under a key for others to find.

    A published page that nobody holds stays until its room is needed, the longest idle going first.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._freed: list[int] = []
        self._num_touched = 0

    @property
    def num_held(self) -> int:
        """The number of pages that have a holder."""
        return len(self._holders)

    def holders(self, page: int) -> int:
        """Counts a page's holders."""
        return self._holders.get(page, 0)

    def find(self, key: bytes) -> int | None:
        """Returns the page published under a key, if any."""
        return self._page_of.get(key)

    def allocate(self) -> int:
        """Takes a page. A freed one comes first, since an untouched one costs no memory yet."""
        if self._freed:
            page = self._freed.pop()
        elif self._num_touched < self.num_pages:
            page = self._num_touched
            self._num_touched += 1
        else:
            page = next(iter(self._idle))
            self.withdraw(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        """Adds a holder."""
        self._idle.pop(page, None)
        self._holders[page] = self.holders(page) + 1

    def release(self, page: int) -> None:
        """Removes a holder."""
        holders = self._holders.pop(page) - 1
        if holders:
            self._holders[page] = holders
        elif page in self._key_of:
            self._idle[page] = None
        else:
            self._freed.append(page)

    def publish(self, page: int, key: bytes) -> int:
        """Publishes a held page, or trades it for its published twin. Returns the page now held."""
        twin = self._page_of.setdefault(key, page)
        self._key_of[twin] = key
        self.hold(twin)
        self.release(page)
        return twin

    def forget_idle(self) -> None:
        """Frees the published pages that nobody holds."""
        while self._idle:
            page, _ = self._idle.popitem()
            self.withdraw(page)
            self._freed.append(page)

    def withdraw(self, page: int) -> None:
        """Unpublishes a page that is about to be written."""
        del self._page_of[self._key_of.pop(page)]


@dataclass(slots=True)
class CachedSequence:
    """One request's part of the cache.

    Attributes:
        pages: Its pages in order, with any that are only reserved.
        keys: The keys of its first pages, which are full, published and never written again.
        num_cached: How many of its tokens the pages hold.
        takes_hits: False once a device may be filling its later pages, which a hit would replace.
    """

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)
    num_cached: int = 0
    takes_hits: bool = True


class PagedCache:
    """Gives requests pages, takes them back, and shares those of a common prefix.

    Attributes:
        sequences: The known requests, by id.
        publisher: Stands for a model that fills the pages too. `commit` leaves `publish` to it.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.pool = PagePool(num_pages)
        self.publisher: object = None
        self.sequences: dict[int, CachedSequence] = {}

    def num_cached(self, request_id: int) -> int:
        """Counts a request's cached tokens."""
        sequence = self.sequences.get(request_id)
        return sequence.num_cached if sequence else 0

    def reserve(self, feeds: Sequence[Feed], num_extra: int = 0) -> bool:
        """Takes prefix hits and makes room for all feeds, or changes nothing and says no."""
        pool, plans = self.pool, []
        needed, revived = 0, set[int]()
        for feed in feeds:
            sequence = self.sequences.get(feed.request_id) or CachedSequence()
            hits = self._find_hits(sequence, feed)
            num_pages = max(self._pages_for(feed.length + num_extra), len(sequence.pages))
            needed += num_pages - len(sequence.pages) - len(hits)
            revived.update(page for page in hits.values() if not pool.holders(page))
            plans.append((feed.request_id, sequence, hits, num_pages))
        if needed + len(revived) > pool.num_pages - pool.num_held:
            return False

        # All hits are held before any page is allocated, which could evict them.
        for request_id, sequence, hits, _ in plans:
            self.sequences[request_id] = sequence
            if hits:
                self._adopt(sequence, hits)
        for _, sequence, _, num_pages in plans:
            while len(sequence.pages) < num_pages:
                sequence.pages.append(pool.allocate())
        return True

    def commit(self, feed: Feed) -> None:
        """Records that a feed has run."""
        self.sequences[feed.request_id].num_cached = feed.length
        if self.publisher is None:
            self.publish(feed)

    def publish(self, feed: Feed) -> None:
        """Lets others find the pages that a feed's settled tokens fill."""
        sequence = self.sequences[feed.request_id]
        if feed.cache_salt is None:
            return
        keys, pages = sequence.keys, sequence.pages
        for index in range(len(keys), feed.num_tokens // self.page_size):
            keys.append(self._key(feed, index, keys[-1] if keys else None))
            pages[index] = self.pool.publish(pages[index], keys[index])

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets the later tokens and gives back the pages that are then empty.

        A page that others hold too cannot be written again, so a cut within one forgets all of it.
        """
        sequence = self.sequences.get(request_id)
        if sequence is None:
            return
        kept = min(max(num_tokens, 0), sequence.num_cached)
        full_pages, rest = divmod(kept, self.page_size)
        if rest and full_pages < len(sequence.keys):
            page = sequence.pages[full_pages]
            if self.pool.holders(page) > 1:
                kept -= rest
            else:
                self.pool.withdraw(page)
        del sequence.keys[full_pages:]
        sequence.num_cached = kept
        self._release_from(sequence, self._pages_for(kept))

    def free(self, request_id: int) -> None:
        """Forgets a request. Its published pages stay for later requests to find."""
        self.truncate(request_id, 0)
        self.sequences.pop(request_id, None)

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def _release_from(self, sequence: CachedSequence, first: int) -> None:
        # Last page first, so that a prefix is evicted from its end.
        while len(sequence.pages) > first:
            self.pool.release(sequence.pages.pop())

    def _find_hits(self, sequence: CachedSequence, feed: Feed) -> dict[bytes, int]:
        """Finds the published pages that continue a sequence, by key and in order."""
        hits: dict[bytes, int] = {}
        first = len(sequence.keys)
        may_hit = sequence.takes_hits and feed.cache_salt is not None
        if not may_hit or sequence.num_cached >= (first + 1) * self.page_size:
            return hits
        key = sequence.keys[-1] if first else None
        shareable = min(feed.num_tokens, feed.length + feed.num_side_drafts - feed.num_logits)
        for index in range(first, shareable // self.page_size):
            key = self._key(feed, index, key)
            page = self.pool.find(key)
            if page is None:
                break
            hits[key] = page
        return hits

    def _adopt(self, sequence: CachedSequence, hits: dict[bytes, int]) -> None:
        self._release_from(sequence, len(sequence.keys))
        for key, page in hits.items():
            self.pool.hold(page)
            sequence.keys.append(key)
            sequence.pages.append(page)
        sequence.num_cached = len(sequence.keys) * self.page_size

    def _key(self, feed: Feed, index: int, previous: bytes | None) -> bytes:
        """Hashes the salt and every token up to the end of a page, given the key before it."""
        if previous is None:
            previous = hashlib.sha256(ascii(feed.cache_salt).encode()).digest()
        tokens = feed.tokens[index * self.page_size : (index + 1) * self.page_size]
        # Text, because ids are range-checked only once it is known which of them must run.
        return hashlib.sha256(previous + repr(list(tokens)).encode()).digest()
