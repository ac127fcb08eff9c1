import json
import sys
from pathlib import Path

import pytest
import tokenizers
from support.vocabularies import CORPUS, write_byte_fallback, write_byte_level, write_sentencepiece, write_settings

from turbo import ModelError, RequestError
from turbo.text.tokenizer import Tokenizer

LAYOUTS = [write_byte_level, write_byte_fallback, write_sentencepiece]


@pytest.mark.parametrize("write", LAYOUTS)
def test_plain_text_gets_exactly_one_bos(tmp_path, write):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    bos = tokenizer.special_ids["<s>"]
    for text in ("the sky", "<s>the sky"):
        ids = tokenizer.encode(text, add_bos=True)
        assert (ids[0], ids.count(bos)) == (bos, 1)
    assert bos not in tokenizer.encode("the sky", add_bos=False)


@pytest.mark.parametrize("write", LAYOUTS)
def test_surrogates_are_paired_or_replaced(tmp_path, write):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("a\ud83d b\ud83d\ude00", add_bos=False) == tokenizer.encode("a\ufffd b😀", add_bos=False)


def test_truncation_and_padding_saved_in_the_file_are_ignored(tmp_path):
    saved = write_byte_level(tmp_path)
    texts = ["hi", CORPUS[0], CORPUS[1] * 300]
    expected = [saved.encode(text).ids for text in texts]
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert [Tokenizer(tmp_path).encode(text, add_bos=True) for text in texts] == expected


def test_token_limit_follows_the_highest_id_across_gaps(tmp_path):
    write_byte_fallback(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["model"]["vocab"]["far"] = 900
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.token_limit, tokenizer.spell(900), tokenizer.spell(899)) == (901, b"far", b"")


def test_tokens_listed_only_in_the_settings_are_added(tmp_path):
    size = write_byte_level(tmp_path).get_vocab_size()
    listed = {size: {"content": "<|end|>", "special": True}}
    write_settings(tmp_path, added_tokens_decoder=listed, eos_token={"content": "<|end|>"})
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.encode("<|end|>", add_bos=False), tokenizer.eos_id) == ([size], size)


def test_internlm2s_sentencepiece_loads_without_its_remote_code(tmp_path):
    model = write_sentencepiece(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("<|im_start|>user\n你好 😀<img><|im_end|>\n", add_bos=True)
    assert ids == [1, 3, *model.encode("user\n你好 😀"), 350, 4, *model.encode("\n")]
    assert (tokenizer.token_limit, tokenizer.eos_id, tokenizer.spell(4)) == (351, 2, b"<|im_end|>")


def test_sentencepiece_takes_tokens_from_added_tokens_json_too(tmp_path):
    model = write_sentencepiece(tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<IMG_CONTEXT>": 352, "</img>": 351, "<img>": 350}))
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("<img><IMG_CONTEXT><IMG_CONTEXT></img>\nthe sky", add_bos=False)
    assert ids == [350, 352, 352, 351, *model.encode("\nthe sky")]
    assert (tokenizer.find("<IMG_CONTEXT>"), tokenizer.find("<absent>"), tokenizer.token_limit) == (352, None, 353)


def test_a_nul_piece_like_internlm2s_is_accepted(tmp_path):
    write_sentencepiece(tmp_path)
    write_settings(tmp_path)
    with (tmp_path / "tokenizer.model").open("ab") as model:
        model.write(b"\x0a\x03\x0a\x01\x00")  # {pieces: {piece: "\0"}}
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(map(tokenizer.spell, tokenizer.encode("a\0b", add_bos=False))) == b"a\0b"
    assert tokenizer.token_limit == 351


def test_text_that_the_tokenizer_cannot_encode_is_a_request_error(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(RequestError, match="cannot encode"):
        Tokenizer(tmp_path).encode("b", add_bos=False)


@pytest.mark.parametrize(("legacy", "spelt"), [(True, b" the</s> the"), (False, b" the</s>the")])
def test_a_dummy_prefix_follows_added_tokens_only_in_legacy_mode(tmp_path, legacy, spelt):
    write_sentencepiece(tmp_path, dummy_prefix=True, legacy=legacy)
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(map(tokenizer.spell, tokenizer.encode("the</s>the", add_bos=False))) == spelt


def test_vocab_and_merges_are_read_through_transformers(tmp_path):
    pytest.importorskip("transformers")
    saved = write_byte_level(tmp_path)
    saved.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    write_settings(tmp_path, tokenizer_class="GPT2Tokenizer")
    assert Tokenizer(tmp_path).encode(CORPUS[1], add_bos=False) == saved.encode(CORPUS[1], add_special_tokens=False).ids


@pytest.mark.parametrize("listed", [True, False], ids=["tokenizer_config.json", "added_tokens.json"])
def test_qwen2s_vocab_and_merges_need_no_transformers(tmp_path, monkeypatch, listed):
    transformers = pytest.importorskip("transformers")
    model = write_byte_level(tmp_path).model
    (tmp_path / "tokenizer.json").unlink()
    size = len(json.loads(Path(model.save(str(tmp_path))[0]).read_text()))
    added = {text: size + index for index, text in enumerate(["<|endoftext|>", "<img>", "</img>"])}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    decoder = {token: {"content": text, "special": True} for text, token in added.items()}
    write_settings(tmp_path, tokenizer_class="Qwen2Tokenizer", **{"added_tokens_decoder": decoder} if listed else {})
    texts = [*CORPUS, "<img></img>\n the 123 dog'S  Ko\u0308ln\r\n<|endoftext|>"]
    expected = transformers.Qwen2Tokenizer.from_pretrained(tmp_path)(texts)["input_ids"]

    monkeypatch.setitem(sys.modules, "transformers", None)
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.encode(text, add_bos=True) for text in texts] == expected
    assert (tokenizer.special_ids, tokenizer.token_limit) == (added, size + 3)


def test_files_saved_on_windows_load(tmp_path):
    saved = write_byte_level(tmp_path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer(tmp_path).encode(CORPUS[3], add_bos=True) == saved.encode(CORPUS[3]).ids


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("content", ["", '{"version": "1.0", "trunc', "version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=name + (".*LFS" if "lfs" in content else "")):
        Tokenizer(tmp_path)


def test_a_lost_vocabulary_is_named(tmp_path):
    write_settings(tmp_path, eos_token="</s>")
    with pytest.raises(ModelError, match="no tokenizer"):
        Tokenizer(tmp_path)
