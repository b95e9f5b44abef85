import random
import re

from ember.text.stops import StopStrings


def test_however_the_text_is_cut_what_is_shown_ends_before_a_stop():
    rng = random.Random(0)
    for _ in range(500):
        stop = "".join(rng.choices("abc", k=rng.randint(1, 4)))
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(6)]
        stops = StopStrings(stop)
        shown = "".join(map(stops.feed, pieces)) + stops.feed("", final=True)
        assert shown == re.split(stop, "".join(pieces))[0]
        assert stops.found == (stop in "".join(pieces))


def test_only_a_possible_start_is_held_back():
    stops = StopStrings(["END", "\n\n"])
    assert [stops.feed(piece) for piece in ("a E", "N", "x\n", "\nb")] == ["a ", "", "ENx", ""]
