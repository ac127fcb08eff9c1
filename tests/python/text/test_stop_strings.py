from hypothesis import given, settings
from hypothesis import strategies as st

from turbo.text.stop_strings import StopStrings

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
any_stops = st.lists(st.text("ab\n", min_size=1, max_size=5), min_size=1, max_size=3)
any_pieces = st.lists(st.text("abc\n", max_size=4), max_size=12)


def cut_slowly(text, stops, include, unarmed):
    for end in range(unarmed + 1, len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include else end - max(map(len, matches))], True
    return text, False


@seeded
@given(stops=any_stops, pieces=any_pieces, include=st.booleans(), unarmed=st.integers(0, 4))
def test_any_split_is_cut_at_the_first_match(stops, pieces, include, unarmed):
    finder, text = StopStrings(stops, include=include), ""
    for i, piece in enumerate(pieces):
        text += finder.push(piece, armed=i >= unarmed)
        if finder.found:
            break
    expected = cut_slowly("".join(pieces), stops, include, len("".join(pieces[:unarmed])))
    assert (text + finder.flush(), bool(finder.found)) == expected


@seeded
@given(stops=any_stops, pieces=any_pieces)
def test_only_a_possible_start_is_held_back(stops, pieces):
    finder, seen, released = StopStrings(stops, include=False), "", ""
    for piece in pieces:
        seen += piece
        released += finder.push(piece)
        if finder.found:
            break
        assert any(stop.startswith(seen[len(released) :]) for stop in stops)


def test_a_failed_match_is_released():
    finder = StopStrings(["DEFGHIJ"], include=False)
    assert [finder.push(piece) for piece in ("ABCD", "EFG", "x", "DE")] == ["ABC", "", "DEFGx", ""]
    assert (finder.flush(), finder.found) == ("DE", None)
