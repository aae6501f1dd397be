import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.data.weaving import Example, weave

TOKENS = st.lists(st.tuples(st.sampled_from([0, 1, 300]), st.booleans()), min_size=1, max_size=6)


@given(st.lists(TOKENS, min_size=1, max_size=6))
def test_each_prefix_is_held_once_and_each_sequence_comes_back(sequences):
    examples = [Example(*map(np.array, zip(*sequence, strict=True))) for sequence in sequences]
    woven = weave(examples)
    prefixes = {tuple(e.ids[: end + 1]) for e in examples for end in range(len(e.ids))}
    assert len(woven.tokens) == len(prefixes)
    assert woven.paths.ravel()[woven.places].tolist() == list(range(len(prefixes)))
    for number, (ids, learned) in enumerate(examples):
        path, is_own = woven.paths[number, : woven.lengths[number]], woven.owners == number
        assert woven.tokens[path].tolist() == ids.tolist()
        assert woven.positions[path].tolist() == list(range(len(ids)))
        assert woven.labels[is_own].tolist() == ids[1:][learned[1:]].tolist()
        assert woven.sources[is_own].tolist() == path[:-1][learned[1:]].tolist()
