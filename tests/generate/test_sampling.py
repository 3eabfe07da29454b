from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest

from netkiln.errors import ModelError
from netkiln.generate.sampling import Rules, Sampling
from netkiln.generate.settings import Settings

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


def settings(**config):
    return Settings((Path("generation_config.json"), config))


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 0.5, "top_p": 0.7}, [0, 0.16, 0, 0.0625, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
    ],
)
def test_the_chances_of_each_token(config, weights):
    sampling, random = Sampling.read(settings(do_sample=True, **config)), Random(0)
    counts = Counter(sampling.draw(np.log(CHANCES, dtype=np.float32), random) for _ in range(2000))
    assert sorted(counts) == np.flatnonzero(weights).tolist()
    np.testing.assert_allclose([counts[x] / 2000 for x in range(5)], np.divide(weights, sum(weights)), atol=0.035)


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ModelError, match="greatest logit is nan"):
        Sampling.read(settings()).draw(np.float32([1, np.nan, 2]), Random(0))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"repetition_penalty": 2}, [-2, 1, 3, 2]),
        ({"no_repeat_ngram_size": 2}, [-1, -np.inf, 3, 4]),
        ({"no_repeat_ngram_size": 1}, [-np.inf, -np.inf, 3, -np.inf]),
        ({"suppress_tokens": [2, 50], "begin_suppress_tokens": [3]}, [-1, 2, -np.inf, 4]),
        ({"bad_words_ids": [[0], [3, 0, 2], [1, 3]]}, [-np.inf, 2, -np.inf, 4]),
        ({"min_length": 5}, [-1, 2, 3, -np.inf]),
        ({"forced_eos_token_id": 1}, [-np.inf, 0, -np.inf, -np.inf]),
    ],
)
def test_the_rules_of_a_config(config, expected):
    logits = np.float32([-1, 2, 3, 4])
    Rules(settings(**config), stop_tokens=[3]).apply(logits, [0, 1, 3, 0], start=2, is_last=True)
    assert logits.tolist() == expected
