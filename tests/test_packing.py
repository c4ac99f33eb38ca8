from hypothesis import given
from hypothesis import strategies as st

from llmrl.packing import Packer, build_tree

sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12)


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


@given(sequence_lists)
def test_each_token_appears_once_and_sees_exactly_its_prefix(sequences):
    ids, tree, paths = build_tree(sequences)
    assert len(ids) == len(prefixes(sequences))
    for sequence, path in zip(sequences, paths):
        assert tuple(ids[path].tolist()) == sequence
        for depth, query in enumerate(path):
            assert tree.positions[query] == depth
            assert [key for key in range(query + 1) if tree.ends[key] > query] == list(path[: depth + 1])


@given(sequence_lists, st.sampled_from(["tree", "rows", "single"]), st.integers(1, 30), st.integers(1, 3))
def test_passes_cover_everything_within_the_budget(sequences, shape, budget, multiple):
    parts = Packer(shape, budget).split_sequences(sequences, multiple)
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))
    assert len(parts) % multiple == 0
    for part in (part for part in parts if len(part) > 1):
        chosen = [sequences[index] for index in part]
        assert shape != "single"
        assert (len(prefixes(chosen)) if shape == "tree" else len(chosen) * max(map(len, chosen))) <= budget


def test_ranks_get_even_loads():
    sequences = [(first,) * 10 for first in range(8)]
    assert [len(part) for part in Packer("tree", 1000).split_sequences(sequences, 2)] == [4, 4]
