"""How the job's own tests of a guess or of the clock are answered."""

import copy
import json
import pickle

import pytest
import yaml
from memfit._probe.learning import branches, numbers
from memfit._probe.learning.numbers import Guess, GuessedCount, Moment


@pytest.fixture(autouse=True, scope="module")
def installed():
    numbers.install()


def test_a_threshold_is_passed_and_both_sides_come_in_time():
    sides = []
    for _ in range(4):
        if not 2 * Guess(1.0) / 3 >= 0.01:
            sides.append("good")
        else:
            sides.append("bad")
    assert sides == ["good", "bad"] * 2


def test_a_side_that_leaves_is_not_taken():
    turns = 0
    for _ in range(5):
        if Guess(1.0) > 0.5:
            continue
        if GuessedCount(1) / 2 < 3:
            break
        if Guess(1.0) > 100:
            raise AssertionError
        assert Guess(1.0) < 100
        turns += 1
    assert turns == 5


def test_two_guesses_and_infinity_are_compared_as_they_are():
    best, improved = float("inf"), []
    for loss in map(Guess, (3.0, 2.0, 2.0, 1.0)):
        if loss < best:
            best = loss
            improved.append(loss)
    assert improved == [3, 2, 1] and min(Guess(2.0), 1.0) == 1 and sorted([Guess(2.0), 1.0]) == [1, 2]


def test_the_clock_strikes_ever_more_seldom_and_never_ends_the_run():
    start, struck = Moment(0.0), []
    for visit in range(1, 20):
        if Moment(1.0) - start > 3600:
            break
        if Moment(1.0) >= start + 600:
            struck.append(visit)
    assert struck == [1, 2, 4, 8, 16]


def test_a_test_that_cannot_be_answered_is_left_alone_and_named(monkeypatch):
    named = []
    monkeypatch.setattr(branches.channel, "caveat", lambda _, place: named.append(place))
    is_due = Moment(1.0) > 600
    branches.report(False)
    assert not is_due and len(named) == 1 and "test_branches.py:" in named[0]


@pytest.mark.parametrize("number", [Guess(0.5), GuessedCount(3), Moment(1.5)])
def test_such_a_number_is_saved_as_a_plain_one(number):
    loaded = [pickle.loads(pickle.dumps(number)), copy.deepcopy(number), json.loads(json.dumps(number))]
    loaded += [yaml.safe_load(dump(number)) for dump in (yaml.dump, yaml.safe_dump)]
    assert {type(it) for it in loaded} == {type(number).__base__} and set(loaded) == {number}
    assert f"{number}" == repr(number) == repr(loaded[0])
