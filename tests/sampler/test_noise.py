import pytest
import torch

from specstep.core.token_hash import extend_hash
from specstep.ops.sampling import philox
from specstep.ops.sampling.interface import Entry, Filters, Flag, Table
from specstep.ops.sampling.philox import Purpose

KEY = torch.tensor([-12345])


def noise(entries, purpose=Purpose.COUPLED, drafts=(), vocab=70, key=KEY):
    table, purposes = Table.pack(entries, key.device), torch.full((len(entries),), purpose)
    drafts = torch.tensor([drafts] * len(entries), dtype=torch.int64)
    return philox.gumbels(table, key, purposes, drafts, slice(None), vocab)


def entry(**fields):
    return Entry(Filters(), 0, **fields)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_answers(counter, key, expected):
    words = philox.philox(torch.tensor(counter).unbind(), torch.tensor(key).unbind())
    assert tuple(words.tolist()) == expected


def test_grouped_noise_is_independent_gumbel_noise():
    count = 20_000
    uniform = (-(-noise([entry(stream=i) for i in range(count)])[:, 0]).exp()).exp()
    gaps = uniform.sort(dim=0).values - torch.linspace(0, 1, count)[:, None]
    assert gaps.abs().max() < 2.5 / count**0.5
    assert (uniform.T.corrcoef() - torch.eye(70)).abs().max() < 5 / count**0.5
    wins = uniform.argmax(dim=1).bincount()
    assert (wins - count / 70).abs().max() < 5 * (count / 70) ** 0.5


def test_no_two_places_share_noise():
    texts = [0], [1], [0, 0], [0, 1], [1, 0]
    entries = [entry(context=extend_hash(0, t), stream=stream) for t in texts for stream in (0, 1)]
    rows = torch.cat([noise(entries, purpose, (2, 2)) for purpose in Purpose]).flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows)


def test_coupled_noise_belongs_to_a_text_whichever_round_reaches_it():
    early, late = (entry(context=extend_hash(0, text)) for text in ([5, 9], [5, 9, 0, 151_935]))
    assert torch.equal(noise([early], drafts=(0, 151_935))[:, 2:], noise([late]))


def test_a_seed_takes_the_place_of_the_key():
    seeded = entry(flags=Flag.SEEDED, seed=KEY.item() % 2**64)
    assert torch.equal(noise([seeded], key=torch.tensor([1])), noise([entry()]))
    assert not torch.equal(noise([entry()], key=KEY + 2**32), noise([entry()]))
