from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import fedweave as fw
from fedweave.core import stored


def test_a_nested_state_comes_back_with_its_types():
    shared = torch.arange(6.0).view(2, 3)
    state = {7: (shared, shared.T, None), "a": [np.arange(3)[::-1], float("inf"), np.float64(2), True, "b"], (1, 2): {}}
    state["narrow"] = torch.ones(2, dtype=torch.bfloat16)
    found = fw.load_state(fw.dump_state(state))
    assert list(found) == list(state) and type(found[7]) is tuple and found["a"][1:] == state["a"][1:]
    torch.testing.assert_close((found[7], found["narrow"]), (state[7], state["narrow"]), rtol=0, atol=0)
    assert isinstance(found["a"][0], np.ndarray) and found["a"][0].tolist() == [2, 1, 0]


@fw.storable
@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    seen: set


def test_records_come_back_and_what_was_shared_is_shared_and_stored_once(monkeypatch):
    record = Record(torch.ones(10_000), {1, (2, 3)})
    content = fw.dump_state(
        [record, record, record.values, np.float32(0.1), range(2, 9), Counter("aab"), torch.ones(())]
    )
    first, second, values, number, span, counts, scalar = fw.load_state(content)
    assert first is second and first.values is values and first.seen == record.seen and len(content) < 41_000
    assert (type(number), span, counts["z"], counts["a"], scalar.shape) == (np.float32, range(2, 9), 0, 2, ())
    monkeypatch.delitem(stored._RECORDS, "own Record")  # a file cannot ask for a class that nobody marked
    with pytest.raises(ValueError, match=r"not a whole state.*own Record"):
        fw.load_state(content)


def test_other_objects_and_damaged_content_are_refused():
    with pytest.raises(ValueError, match="cannot hold a function"):
        fw.dump_state([{1: lambda: 0}])
    with pytest.raises(ValueError, match="not a whole state"):
        fw.load_state(fw.dump_state(torch.ones(9))[:-3])
