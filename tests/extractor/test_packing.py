import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layertap.extractor.packing import Item, image_batches, text_batches

TEXTS = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=200).map(lambda ids: (9, *ids)), min_size=1, max_size=30
)


@given(TEXTS, st.integers(1, 2000))
def test_each_text_is_a_path_that_sees_exactly_its_own_earlier_tokens(texts, budget):
    seen = []
    for batch in text_batches(enumerate(Item(ids, range(1, len(ids))) for ids in texts), budget):
        size, bags = batch.tokens.shape[1], np.split(batch.bags, batch.bag_starts[1:])
        for at, (number, path) in enumerate(zip(batch.numbers, batch.paths)):
            assert tuple(batch.tokens.ravel()[path]) == texts[number]
            assert list(batch.positions.ravel()[path]) == list(range(len(path)))
            for depth, token in enumerate(path):
                assert set(np.flatnonzero(batch.sees[token // size, token % size])) == set(path[: depth + 1] % size)
            assert (list(bags[at]), list(bags[len(batch.paths) + at])) == (list(path[1:]), [path[-1]])
            seen.append(number)
    assert sorted(seen) == list(range(len(texts)))


def test_a_shared_prefix_is_computed_once():
    items = [Item((9, 1, 2, 3, last), range(1, 5)) for last in (4, 5, 6, 6)]
    assert [batch.computed for batch in text_batches(enumerate(items), 1024)] == [4 + 3]


@given(st.lists(st.integers(5, 9), min_size=1, max_size=40), st.integers(1, 100))
def test_every_image_is_batched_once_with_its_own_pixels(lengths, budget):
    items = [Item((1,) * length, range(1, length), {"n": number}) for number, length in enumerate(lengths)]
    batches = list(image_batches(enumerate(items), budget))
    assert sorted(number for batch in batches for number in batch.numbers) == list(range(len(items)))
    assert all([picture["n"] for picture in batch.pictures] == list(batch.numbers) for batch in batches)
