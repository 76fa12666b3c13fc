from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orlop.mesos.recordio import Decoder, FramingError, frame

# Digits and line feeds are what a decoder could mistake for framing.
RECORDS = st.lists(
    st.binary(min_size=1) | st.text("019\né", min_size=1, max_size=120).map(str.encode), max_size=6
)


def decode(stream, cuts, **options):
    """The records, and how the stream ended."""
    decoder, records = Decoder(**options), []
    try:
        for start, end in pairwise([0, *sorted(cuts), len(stream)]):
            records.extend(decoder.feed(stream[start:end]))
    except FramingError:
        return records, "fault"
    return records, "within" if decoder.is_within_record else "between"


def every_split(stream):
    for chosen in product((False, True), repeat=len(stream) - 1):
        yield [place for place, is_cut in enumerate(chosen, 1) if is_cut]


@pytest.mark.parametrize("records", [[b"1\n", b"\n", b"2\n3"], [b"0123456\n89"]])
def test_every_one_of_the_ways_to_split_a_short_stream_gives_its_records(records):
    stream = b"".join(map(frame, records))
    assert all(decode(stream, cuts) == (records, "between") for cuts in every_split(stream))


@given(RECORDS, st.data())
def test_any_split_of_any_stream_gives_its_records(records, data):
    stream = b"".join(map(frame, records))
    cuts = data.draw(st.lists(st.integers(0, len(stream))))
    assert decode(stream, cuts) == decode(stream, range(len(stream))) == (records, "between")


@given(RECORDS.filter(bool), st.data())
def test_a_truncated_stream_gives_its_whole_records_and_says_that_it_was_cut(records, data):
    lost = data.draw(st.integers(1, len(frame(records[-1])) - 1))
    assert decode(b"".join(map(frame, records))[:-lost], []) == (records[:-1], "within")


@given(st.text("0123\n -x", max_size=40).map(str.encode), st.lists(st.integers(0, 40)))
def test_how_garbage_is_split_makes_no_difference(stream, cuts):
    assert decode(stream, cuts, max_record_bytes=20) == decode(stream, [], max_record_bytes=20)


@pytest.mark.parametrize("bad", [b"\n", b"0\n", b"-1\n", b" 2\n", b"1_0\n", b"{", b"9" * 21, b"67108865\n"])
def test_a_bad_length_is_a_fault_at_once_and_spares_the_records_before_it(bad):
    assert decode(frame(b"first") + bad, []) == ([b"first"], "fault")


def test_a_length_counts_bytes():
    assert frame("é".encode()) == b"2\n\xc3\xa9"
