"""Reading a job's loops, on plain Python with no model."""

import pytest
from memfit._probe.core.users_code import USER
from memfit._probe.trial import loops


def own_loops():
    return [loop for loop in loops.enclosing(USER) if loop.place.startswith(__file__)]


def test_nested_ranges_tell_how_much_of_the_run_is_done():
    epochs, seen = 4, []
    for epoch in range(1, epochs + 1):  # noqa: B007
        for step in range(0, 50, 5):  # noqa: B007
            seen.append(loops.share_done(own_loops(), None))
    assert seen == pytest.approx([step / 40 for step in range(40)])


def test_a_loader_tells_the_share_of_its_epoch_and_a_while_its_limit():
    epoch = 0
    while epoch < 5:
        for _batch in [None]:
            assert loops.share_done(own_loops(), (1, 4)) == pytest.approx((epoch + 0.25) / 5)
        epoch += 1


def test_a_test_of_counts_that_leaves_the_loop_is_its_limit():
    made, most, seen = 0, 9, []
    while True:
        seen.append(loops.share_done(own_loops(), None))
        assert not own_loops()[0].ends_by_results
        made += 1
        if made > most:
            break
    assert seen == pytest.approx([step / 10 for step in range(10)])


class Judge:
    a = b = 0

    def __call__(self, value):
        self.a += 1
        self.b = self.a > 3


def by_a_counter(look, measure):
    a, b = 9.0, 0
    for _c in range(50):
        look()
        d = measure()
        if d < a:
            a, b = d, 0
        else:
            b += 1
        if b >= 3:
            break


def by_an_object(look, measure):
    a = Judge()
    for _c in range(50):
        look()
        a(measure())
        if a.b:
            return


def by_counts(look, measure):
    a = 0
    for _c in range(50):
        look()
        measure()
        a += 1  # noqa: SIM113
        if a >= 4:
            break


def to_its_end(look, measure):
    for _c in range(50):
        look()
        if measure() < 0:
            break


@pytest.mark.parametrize(
    ("job", "is_early"), [(by_a_counter, True), (by_an_object, True), (by_counts, False), (to_its_end, False)]
)
def test_a_loop_that_results_end_early_is_noticed_whatever_its_variables_are_called(job, is_early):
    exits, events = loops.Exits(), []
    job(lambda: exits.note(own_loops(), 10 * len(events), True), lambda: events.append(0) or 1.0)
    early = exits.left_early(10 * len(events))
    assert (early and early[1]) == ("after about 4 of its 50 turns" if is_early else None)
