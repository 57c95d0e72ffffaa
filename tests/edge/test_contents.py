import numpy as np
from hypothesis import given, strategies as st

from splitaudit_edge.contents import HASH, among, places_in

# Few values in each half, so that hashes repeat, share a cell of the table, and end in zeros.
HASHES = st.lists(st.tuples(*[st.sampled_from([0, 1, 1 << 20, 1 << 40, 2**64 - 1])] * 2), max_size=30)


@given(HASHES, HASHES)
def test_each_hash_is_found_at_its_first_place(held, wanted):
    arrays = [np.array(pairs, np.uint64).reshape(-1).view(HASH) for pairs in (held, wanted)]
    assert places_in(*arrays).tolist() == [held.index(pair) if pair in held else -1 for pair in wanted]
    assert among(*arrays[::-1]).tolist() == [pair in held for pair in wanted]
