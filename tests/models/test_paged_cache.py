"""The bookkeeping of pages."""

from specstep.core.feed import Feed
from specstep.models.paged_cache import PagedCache

TEXT = list(range(13))


def run(cache, request_id, tokens, salt="", **options):
    """Caches a sequence, and returns how many of its tokens were found."""
    feed = Feed(request_id, tokens, len(tokens), cache_salt=salt, **options)
    assert cache.reserve([feed])
    found = cache.num_cached(request_id)
    cache.commit(feed)
    return found


def test_a_prefix_is_shared_while_its_first_request_still_runs():
    cache = PagedCache(8, 4)
    assert [run(cache, sample, TEXT) for sample in range(3)] == [0, 12, 12]
    assert cache.pool.num_held == 3 + 3


def test_a_prefix_that_two_requests_computed_at_once_is_kept_once():
    cache = PagedCache(8, 4)
    feeds = [Feed(i, TEXT, 13, cache_salt="") for i in range(2)]
    assert cache.reserve(feeds)
    for feed in feeds:
        cache.commit(feed)
    assert cache.pool.num_held == 3 + 2


def test_only_the_same_salt_shares():
    cache = PagedCache(32, 4)
    salts = ["a", "b", "", None, None, "a"]
    assert [run(cache, i, TEXT, salt) for i, salt in enumerate(salts)] == [0, 0, 0, 0, 0, 12]


def test_a_page_is_found_only_after_the_same_earlier_tokens():
    cache = PagedCache(32, 4)
    run(cache, 0, TEXT)
    assert run(cache, 1, [99, *TEXT[1:]]) == 0
    assert run(cache, 2, TEXT[4:]) == 0
    assert run(cache, 3, [*TEXT[:7], 99, *TEXT[8:]]) == 4


def test_hits_stop_short_of_the_positions_that_need_logits():
    cache = PagedCache(32, 4)
    run(cache, 0, TEXT)
    assert run(cache, 1, TEXT[:12]) == 8
    assert run(cache, 2, TEXT, num_logits=13) == 0


def test_each_chunk_of_a_prompt_takes_its_hits():
    cache = PagedCache(32, 4)
    run(cache, 0, TEXT)
    assert run(cache, 1, TEXT[:6], num_logits=0) == 4
    assert run(cache, 1, TEXT) == 12
    assert cache.pool.num_held == 3 + 2


def test_drafts_are_shared_only_once_they_are_settled():
    cache = PagedCache(32, 4)
    run(cache, 0, TEXT[:5], drafts=TEXT[5:12])
    probe = Feed(1, TEXT, 13, cache_salt="")
    assert cache.reserve([probe])
    assert cache.num_cached(1) == 4
    run(cache, 0, TEXT)
    assert run(cache, 2, TEXT) == 12


def test_the_longest_idle_prefix_is_evicted_first_and_from_its_end():
    cache = PagedCache(7, 4)
    older, newer = TEXT, TEXT[::-1]
    for tokens in (older, newer, [50] * 5):
        run(cache, 0, tokens)
        cache.free(0)
    assert run(cache, 1, newer) == 12
    cache.free(1)
    assert run(cache, 2, older) == 8


def test_idle_pages_that_a_request_would_revive_count_against_the_room():
    cache = PagedCache(4, 4)
    run(cache, 0, TEXT)
    cache.free(0)
    run(cache, 1, [99])
    assert not cache.reserve([Feed(2, TEXT, 13, cache_salt="")])
    assert (cache.pool.num_held, list(cache.sequences)) == (1, [1])


def test_freed_pages_are_used_again_before_untouched_ones():
    cache = PagedCache(1000, 4)
    for request_id in range(50):
        run(cache, request_id, TEXT[:7], salt=None, drafts=[0] * 6)
        assert sorted(cache.sequences[request_id].pages) == [0, 1, 2, 3]
        cache.truncate(request_id, 7)
        assert cache.pool.num_held == 2
        cache.free(request_id)
    assert (cache.pool.num_held, cache.sequences) == (0, {})
