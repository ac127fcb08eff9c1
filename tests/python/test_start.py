"""Choosing a device and planning memory."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.checkpoints import VOCABULARY, edit_json, write_checkpoint
from support.engines import answer, wait_until

import turbo
from turbo import DeviceError, Engine, EngineConfig, ModelError, OutOfMemoryError, RequestError, _core

V100 = SimpleNamespace(ordinal=0, name="Tesla V100", drives_display=False)


@pytest.fixture
def cards(monkeypatch):
    """Sets what the driver reports."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def report(*cards, problem="", unusable=False):
        monkeypatch.setattr(
            _core, "find_cards", lambda: SimpleNamespace(cards=cards, problem=problem, unusable=unusable)
        )

    return report


def test_auto_takes_the_cpu_where_there_is_no_card(tiny, cards):
    cards(problem="There is no NVIDIA driver.")
    assert Engine(tiny).stats().backend.startswith("cpu")
    for fields in ({"device": "cuda"}, {"devices": [0]}):
        with pytest.raises(DeviceError, match="no NVIDIA driver"):
            Engine(tiny, **fields)


def test_auto_never_falls_back_from_a_card_that_cannot_be_used(tiny, cards, monkeypatch):
    cards(problem="The driver is too old.", unusable=True)
    with pytest.raises(DeviceError, match=r"(?s)too old.*--device cpu"):
        Engine(tiny)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Engine(tiny).stats().backend.startswith("cpu")


def test_auto_never_falls_back_in_a_build_without_cuda(tiny, cards, monkeypatch, tmp_path):
    cards(V100)
    monkeypatch.setattr(_core, "__file__", str(tmp_path / Path(_core.__file__).name))
    with pytest.raises(DeviceError, match="--device cpu"):
        Engine(tiny)


def test_a_card_that_is_not_there_is_refused_with_those_that_are(tiny, cards):
    cards(V100)
    with pytest.raises(DeviceError, match=r"card 2.*0 \(Tesla V100\)"):
        Engine(tiny, devices=[2])


def test_more_ranks_than_cards_are_refused_with_the_remedy(tiny, cards):
    cards(V100)
    with pytest.raises(DeviceError, match=r"tp=2 needs 2 cards.*0 \(Tesla V100\). Lower tp to 1"):
        Engine(tiny, tp=2)


def test_a_model_too_large_is_refused_before_its_weights_are_read(tmp_path, device):
    folder = write_checkpoint(tmp_path).folder
    edit_json(folder / "config.json", hidden_size=16384, intermediate_size=65536, num_hidden_layers=1000)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(OutOfMemoryError, match=r"(?is)does not fit.*weights"):
        Engine(folder, device=device)


def test_a_failed_start_leaves_no_thread_behind(tmp_path):
    folder = write_checkpoint(tmp_path).folder
    (folder / "model.safetensors").write_bytes(b"")
    threads = set(Path("/proc/self/task").iterdir())
    with pytest.raises(ModelError, match=r"model\.safetensors") as kept:
        Engine(folder, device="cpu", threads=4)
    wait_until(lambda: set(Path("/proc/self/task").iterdir()) <= threads)
    assert kept.tb is not None


def test_a_given_setting_that_is_capped_is_a_warning(tiny, caplog):
    with caplog.at_level(logging.INFO, "turbo"):
        Engine(tiny, device="cpu", cache_tokens=128).close()
        assert [record.levelname for record in caplog.records if "1024" in record.message] == ["INFO"]
        caplog.clear()
        Engine(tiny, device="cpu", cache_tokens=128, session_len=1000).close()
        assert [record.levelname for record in caplog.records if "1000" in record.message] == ["WARNING"]


def test_lmdeploys_fields_are_accepted_where_they_change_nothing(tiny):
    config = turbo.TurbomindEngineConfig(
        dtype="bfloat16", model_format="hf", cache_block_seq_len=128, tp=1, quant_policy=0
    )
    assert answer(Engine(tiny, config, device="cpu"), "Hi") == answer(Engine(f"{tiny}/", device="cpu"), "Hi")
    with pytest.raises(ModelError, match=r"model_format is 'awq'.*'hf'"):
        Engine(tiny, config, device="cpu", model_format="awq")


def test_a_config_changed_after_it_was_made_is_checked_again(tiny):
    config = EngineConfig()
    config.session_len = "long"
    with pytest.raises(turbo.Error, match="session_len"):
        Engine(tiny, config)


def test_a_model_without_a_tokenizer_takes_token_ids(tmp_path, caplog):
    folder = write_checkpoint(tmp_path).folder
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with Engine(folder, device="cpu") as engine:
        assert "prompts must be token ids" in caplog.text
        reply = answer(engine, [1, 2], max_new_tokens=2, logit_bias={VOCABULARY - 1: 100})
        assert (reply.token_ids, reply.text) == ([VOCABULARY - 1] * 2, "")
        with pytest.raises(RequestError, match=r"has no tokenizer.*takes token ids"):
            engine.stream_infer("Hi")


def test_text_beyond_the_models_vocabulary_blames_the_tokenizer(tmp_path):
    with Engine(write_checkpoint(tmp_path, vocab_size=256).folder, device="cpu") as engine:
        assert answer(engine, "Hi", do_preprocess=False, max_new_tokens=2).generate_token_len == 2
        with pytest.raises(RequestError, match=r"token id 258.*of 256: the model's tokenizer is larger"):
            engine.stream_infer("Hi")


@pytest.mark.parametrize(("session_len", "limit"), [(None, r"128 .*cache_tokens=100\)$"), (64, "64 .*together$")])
def test_too_long_a_prompt_names_the_setting_that_limits_it(tiny, session_len, limit):
    engine = Engine(tiny, device="cpu", cache_tokens=100, session_len=session_len)
    with engine, pytest.raises(RequestError, match=f"200 tokens.* {limit}"):
        engine.stream_infer([1] * 200)


@pytest.mark.parametrize("model", [None, 7, b"folder"])
def test_a_model_that_is_no_name_is_a_model_error(model):
    with pytest.raises(ModelError, match="must be a hub id or a folder"):
        Engine(model, device="cpu")


def test_a_cache_in_tokens_outranks_a_share_and_says_so(tiny, caplog):
    with Engine(tiny, device="cpu", cache_max_entry_count=0.7, cache_tokens=640, session_len=256) as engine:
        assert engine.stats().pages_total == 10
    assert "cache_max_entry_count is not used" in caplog.text
