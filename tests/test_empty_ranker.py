import pytest

import streamrank


def test_a_ranker_without_events_predicts_with_its_click_model():
    snapshot = streamrank.Ranker(no_choice=True, position_bias=True).solve()
    assert snapshot.probabilities(["a", "b"], displayed=True) == pytest.approx([0.5, 0.5])
    assert snapshot.get_click_rates(["a"]) == pytest.approx([0.5])
    assert snapshot.compute_no_choice_probability(["a", "b"]) == pytest.approx(1 / 3)
