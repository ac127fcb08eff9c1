import functools
from typing import Any, NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.vocabularies import write_byte_fallback, write_byte_level, write_sentencepiece

from turbo.text.detokenizer import Detokenizer
from turbo.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
LAYOUTS = {
    "byte level": write_byte_level,
    "byte fallback": write_byte_fallback,
    "sentencepiece": write_sentencepiece,
    "dummy prefix": functools.partial(write_sentencepiece, dummy_prefix=True),
}


class Pair(NamedTuple):
    ours: Tokenizer
    library: Any


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    def pair(write):
        folder = tmp_path_factory.mktemp("tokenizer")
        library = write(folder)
        return Pair(Tokenizer(folder), library)

    return {name: pair(write) for name, write in LAYOUTS.items()}


def decode(tokenizer, groups, skip_special=True, starts_text=True):
    detokenizer = Detokenizer(tokenizer, skip_special=skip_special, starts_text=starts_text)
    return [*map(detokenizer.push, groups), detokenizer.flush()]


any_ids = st.lists(st.integers(0, 360), max_size=30)


@pytest.mark.parametrize("layout", LAYOUTS)
@seeded
@given(groups=st.lists(any_ids, max_size=6), skip_special=st.booleans())
def test_streamed_text_equals_unstreamed_text(pairs, layout, groups, skip_special):
    ids = [token for group in groups for token in group]
    texts = {"".join(decode(pairs[layout].ours, split, skip_special)) for split in ([ids], groups, [[i] for i in ids])}
    (text,) = texts
    assert text.encode().decode() == text  # no lone surrogate, so it is valid in JSON


@seeded
@given(ids=any_ids, skip_special=st.booleans())
def test_any_byte_level_ids_read_as_the_library_reads_them(pairs, ids, skip_special):
    ours, library = pairs["byte level"]
    assert "".join(decode(ours, [ids], skip_special)) == library.decode(ids, skip_special_tokens=skip_special)


@pytest.mark.parametrize("layout", LAYOUTS)
@seeded
@given(text=st.text(st.sampled_from(" \nthea你😀é") | st.characters(codec="utf-8", exclude_characters="▁")))
def test_text_survives_encoding_and_streaming(pairs, layout, text):
    ours = pairs[layout].ours
    assert "".join(decode(ours, [[token] for token in ours.encode(text, add_bos=True)])) == text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_an_emoji_is_held_back_and_replaced_at_the_end(pairs, layout):
    ours = pairs[layout].ours
    emoji = [[token] for token in ours.encode("😀", add_bos=False)[-4:]]
    assert decode(ours, emoji) == ["", "", "", "😀", ""]
    assert decode(ours, emoji[:2]) == ["", "", "\ufffd"]


def test_stray_bytes_are_released_at_once(pairs):
    ours, library = pairs["byte fallback"]
    assert decode(ours, [[library.token_to_id("<0x80>")]] * 50) == ["\ufffd"] * 50 + [""]


def test_a_continuation_keeps_its_first_space(pairs):
    ours, library = pairs["byte fallback"]
    word = [[library.token_to_id("▁the")]]
    assert (decode(ours, word, starts_text=False)[0], decode(ours, word, starts_text=True)[0]) == (" the", "the")
