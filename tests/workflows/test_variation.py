import numpy as np
import pytest

from paddlenlp_asp.workflows.recover.variation import VariedBatches

PAD, START, END = 0, 1, 2


def random_batch(random):
    lengths = random.integers(2, 40, random.integers(1, 6))
    ids = np.full((len(lengths), lengths.max()), PAD)
    for row, length in zip(ids, lengths, strict=True):
        row[:length] = [START, *random.integers(3, 500, length - 2), END]
    return {"input_ids": ids, "attention_mask": np.int64(ids != PAD)}


@pytest.mark.parametrize("seed", range(10))
def test_a_variant_is_new_text_in_the_frame_of_its_batch(seed):
    random = np.random.default_rng(seed)
    own = [random_batch(random) for _ in range(80)]
    copies = [batch["input_ids"].copy() for batch in own]
    varied, again = (VariedBatches(own, 240, [PAD, START, END]) for _ in range(2))
    changed = []
    for index in random.permutation(len(varied)):
        ids, source = varied[index]["input_ids"], copies[index % 80]
        np.testing.assert_array_equal(ids, again[index]["input_ids"])
        np.testing.assert_array_equal(np.minimum(ids, 3), np.minimum(source, 3))
        assert ids.max() < 500
        if index < 80:
            np.testing.assert_array_equal(ids, source)
        else:
            changed += list((ids != source)[source > END])
    assert np.mean(changed) > 0.9


def test_a_text_of_special_tokens_alone_stays_as_it_is():
    batch = {"input_ids": np.array([[START, END]])}
    np.testing.assert_array_equal(VariedBatches([batch], 2, [START, END])[1]["input_ids"], [[START, END]])
