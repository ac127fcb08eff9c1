"""`turbo plan`, on the configs of real models."""

import json
import logging
import re
from types import SimpleNamespace

import pytest
from support.checkpoints import Quantization, edit_json, write_checkpoint, write_json
from support.real_configs import CONFIGS

from turbo import Engine, Error, _cards, _core
from turbo.cli import main
from turbo.convert.fields import Fields
from turbo.convert.schemes import read_scheme

GIB = 2**30
FOUR_CARDS = "--tp 4 --session-len 32000 --cache-max-entry-count 0.7 --enable-prefix-caching --backend turbomind"


@pytest.fixture
def model(tmp_path):
    """A folder that holds nothing but the config of the model of that name."""

    def write(name):
        (tmp_path / name).mkdir(exist_ok=True)
        write_json(tmp_path / name / "config.json", CONFIGS[name])
        return tmp_path / name

    return write


@pytest.fixture
def plan(capsys):
    def run(folder, flags=""):
        code = main(["plan", str(folder), *flags.split(), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert code == (0 if found["fits"] else 1)
        return SimpleNamespace(**found)

    return run


@pytest.fixture
def table(capsys):
    def run(folder, flags=""):
        main(["plan", str(folder), *flags.split()])
        return "".join(capsys.readouterr())

    return run


def number_after(label, text):
    return int(re.search(rf"{label}: ([\d,]+)", text)[1].replace(",", ""))


def test_the_json_is_one_flat_object_with_fixed_keys(model, plan):
    found = plan(model("Qwen3-32B"), "--gpu h100")
    assert list(vars(found)) == [
        *("fits", "device_bytes", "weights_bytes", "workspace_bytes", "cache_bytes", "kv_bytes_per_token"),
        *("state_bytes_per_sequence", "session_len", "max_batch_size", "suggestions"),
    ]
    assert found.weights_bytes == pytest.approx(2 * 32.76e9, rel=0.001)
    assert (found.kv_bytes_per_token, found.state_bytes_per_sequence) == (64 * 8 * 128 * 2 * 2, 0)
    assert (found.session_len, found.max_batch_size, found.suggestions) == (40960, 128, [])
    assert found.weights_bytes + found.workspace_bytes + found.cache_bytes < found.device_bytes < 79.1 * GIB


def test_qwen3_32b_fits_four_22_gib_cards_with_the_flags_that_were_given(model, plan):
    for card in ("2080ti-22gb", "2080ti --gpu-memory 22GiB"):
        found = plan(model("Qwen3-32B"), f"--gpu {card} {FOUR_CARDS}")
        assert (found.fits, found.session_len) == (True, 32000)
        assert 20.5 * GIB < found.device_bytes < 21.5 * GIB
        assert found.cache_bytes == pytest.approx(0.7 * (found.device_bytes - found.weights_bytes), rel=0.01)


def test_qwen3_32b_is_refused_on_four_11_gib_cards_with_advice_for_those_four(model, plan, table):
    flags = f"--gpu 2080ti {FOUR_CARDS}"
    found = plan(model("Qwen3-32B"), flags)
    assert not found.fits
    assert {"--tp 8", "--quantize int4"} <= set(found.suggestions)
    for suggestion in found.suggestions:  # none cuts the session short without saying so
        asked = re.findall(r"--session-len (\d+)", f"{flags} {suggestion}")[-1]
        assert plan(model("Qwen3-32B"), f"{flags} {suggestion}").session_len == int(asked)
    assert re.search(r"(?s)Weights .*does not fit.* of weights.*\n  --quantize int4", table(model("Qwen3-32B"), flags))


@pytest.mark.parametrize(
    ("name", "flags", "one_of_them"),
    [
        ("Qwen3-32B", f"--gpu 2080ti {FOUR_CARDS}", "--quantize int8 --quant-policy 8"),
        ("Qwen3-32B", "--gpu v100-32gb --quantize int8", "--quantize int4"),
        ("Qwen3-32B", "--gpu 2080ti --gpu-memory 6GiB --devices 0", None),
        ("Qwen3-32B-AWQ", "--gpu 3090 --session-len 32000", "--quant-policy 8"),
        ("Qwen3-32B-AWQ", "--gpu 3090 --session-len 40960 --max-prefill-token-num 16384", "--quant-policy 4"),
        ("Qwen3-32B-AWQ", "--gpu v100-32gb --cache-max-entry-count 0.999", "--cache-max-entry-count"),
        ("Qwen3-32B-AWQ", "--gpu v100-32gb --cache-tokens 1000000", "--cache-tokens"),
        ("Qwen3-32B-AWQ", "--gpu v100-32gb --gpu-memory 10GiB", "--gpu-memory"),
    ],
)
def test_each_suggestion_makes_it_fit_when_appended(model, plan, name, flags, one_of_them):
    found = plan(model(name), flags)
    assert not found.fits
    assert any(each.startswith(one_of_them) for each in found.suggestions) if one_of_them else not found.suggestions
    for suggestion in found.suggestions:
        assert plan(model(name), f"{flags} {suggestion}").fits, suggestion


def test_the_27b_hybrid_fits_one_v100_with_no_flags(model, plan, table):
    folder = model("Qwen3.6-27B-AWQ")
    found, text = plan(folder, "--gpu v100-32gb"), table(folder, "--gpu v100-32gb")
    assert found.fits
    assert found.session_len == number_after("Longest context", text) >= 100_000
    assert number_after("Requests of 8,000 tokens at once", text) >= 8
    assert "2.37 GiB pinned for the input embedding" in text
    assert found.kv_bytes_per_token == 16 * 4 * 256 * 2 * 2
    state = 48 * 4 * (48 * 128 * 128 + 3 * 10240)  # fp32: a matrix for each head, and the convolution's last inputs
    assert state <= found.state_bytes_per_sequence < 1.05 * state
    assert plan(folder, "--gpu v100-32gb --max-batch-size 1 --session-len 2048").fits


def test_a_servers_command_line_can_be_planned_as_it_is(model, plan):
    folder, flags = model("Qwen3-32B"), f"--gpu 2080ti-22gb {FOUR_CARDS}"
    serving = "--model-name Qwen3-32B --server-port 8000 --max-concurrent-requests 1 --api-keys KEY --eager-mode"
    assert plan(folder, f"{flags} {serving}") == plan(folder, flags)


@pytest.mark.parametrize(
    ("scheme", "key"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "modules_to_not_convert"),
        ({"quant_method": "awq"}, "modules_to_not_convert"),
        ({"quant_method": "gptq"}, "modules_to_not_convert"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": {}}},
            "ignore",
        ),
    ],
)
def test_a_thousand_dense_modules_are_matched_without_a_pattern_for_each(model, plan, scheme, key):
    """Qwen's FP8 releases list that many, which is more than `re` keeps compiled."""
    folder = model("Qwen3.6-27B-AWQ")
    names = [f"model.language_model.layers.{index}.mlp.down_proj" for index in range(1000)]
    edit_json(folder / "config.json", quantization_config=scheme | {key: ["lm_head"]})
    quantized = plan(folder, "--gpu h200").weights_bytes
    edit_json(folder / "config.json", quantization_config=scheme | {key: ["lm_head", *names]})
    assert len(read_scheme(Fields.read(folder / "config.json").object("quantization_config")).dense) == 1
    more_bits = 8 * (plan(folder, "--gpu h200").weights_bytes - quantized) / (64 * 5120 * 17408)
    assert more_bits == pytest.approx(8 if scheme["quant_method"] == "fp8" else 12, abs=0.3)  # less the scales


def test_a_mixture_counts_every_expert_and_is_told_to_quantise_them(model, plan):
    assert plan(model("Qwen3-30B-A3B"), "--gpu h100").weights_bytes == pytest.approx(2 * 30.53e9, rel=0.005)
    assert "--quantize int4" in plan(model("Qwen3-30B-A3B"), "--gpu v100-32gb").suggestions


@pytest.mark.parametrize("cards", ["2080ti-22gb", "2080ti --gpu-memory 22GiB", "v100-16gb --tp 2"])
def test_the_27b_hybrid_gets_64000_tokens_on_smaller_cards_with_an_8_bit_cache(model, plan, cards):
    found = plan(model("Qwen3.6-27B-AWQ"), f"--gpu {cards} --quant-policy 8")
    assert found.fits
    assert found.session_len >= 64000


def test_the_picture_gives_way_before_the_context_and_the_plan_says_so(model, plan, table):
    folder = model("Qwen3.6-27B-AWQ")
    roomy, tight = table(folder, "--gpu h100"), table(folder, "--gpu v100-32gb")
    assert re.search(r"Vision encoder .* 8\d\d MiB of weights, and room for 16,384 tokens a tile", roomy)
    assert "max_image_tokens" not in roomy
    assert "max_image_tokens was lowered from 16384 to 2048" in tight
    assert "room for 16,384 tokens" in table(folder, "--gpu v100-32gb --session-len 32000")
    assert "room for 8,192 tokens" in table(folder, "--gpu v100-32gb --max-image-tokens 8192")


def test_without_the_encoder_the_cache_gets_its_memory(model, plan, table):
    folder = model("Qwen3.6-27B-AWQ")
    whole, text = plan(folder, "--gpu v100-32gb"), plan(folder, "--gpu v100-32gb --language-model-only")
    saved = whole.weights_bytes + whole.workspace_bytes - text.weights_bytes - text.workspace_bytes
    assert text.cache_bytes - whole.cache_bytes == pytest.approx(saved, rel=0.01) and saved > 0.9 * GIB
    assert "Vision encoder" not in table(folder, "--gpu v100-32gb --language-model-only")


@pytest.mark.parametrize(
    ("flags", "one_of_them"),
    [
        ("--session-len 215000 --max-image-tokens 256", "--language-model-only"),
        ("--session-len 200000 --max-image-tokens 16384", "--max-image-tokens"),
    ],
)
def test_a_refusal_suggests_less_of_the_encoder(model, plan, flags, one_of_them):
    folder, flags = model("Qwen3.6-27B-AWQ"), f"--gpu v100-32gb {flags}"
    suggestions = plan(folder, flags).suggestions
    assert any(each.startswith(one_of_them) for each in suggestions)
    assert all(plan(folder, f"{flags} {each}").fits for each in suggestions)


def test_an_encoder_that_was_not_asked_for_goes_before_the_model_is_refused(model, plan, table):
    folder, flags = model("Qwen3.6-27B-AWQ"), "--gpu v100-32gb --session-len 215000"
    assert plan(folder, flags) == plan(folder, f"{flags} --language-model-only")
    assert plan(folder, flags).fits
    assert "The vision encoder is left out" in table(folder, flags)
    assert "--language-model-only" in plan(model("InternVL2-8B"), "--gpu v100-16gb --session-len 4096").suggestions


def test_internvl2_8b_fits_a_4090_with_nothing_lowered(model, table):
    text = table(model("InternVL2-8B"), "--gpu 4090 --gpu-memory 23GiB")
    assert "Vision encoder" in text and "Longest context" in text and "lowered from 8192" not in text


def test_the_table_adds_up_and_labels_its_estimates(model, table):
    text = table(model("Qwen3-32B-AWQ"), "--gpu v100-16gb --tp 2")
    rows = re.findall(r"(?m)^  (\S.*?) +([\d.]+) ([GM])iB +#* *(.*)$", text.replace("iB\n", "iB \n"))
    sizes = {name: float(size) / (1024 if unit == "M" else 1) for name, size, unit, _ in rows}
    assert sizes.pop("Total") == pytest.approx(sum(sizes.values()), abs=0.03)
    assert sum(sizes.values()) == pytest.approx(15.77, abs=0.03)
    estimates = [name for name, _, _, remark in rows if remark.startswith("estimate")]
    assert estimates == ["CUDA context", "NCCL's buffers", "CUDA graphs"]
    tokens = int(re.search(r"([\d,]+) tokens at", text)[1].replace(",", ""))
    assert number_after("Requests of 8,000 tokens at once", text) == tokens // 8000


@pytest.mark.parametrize("free_gib", [None, 31.7, 24])
def test_on_this_machine_it_counts_what_others_hold_and_opens_no_library(model, plan, table, monkeypatch, free_gib):
    cards = [
        SimpleNamespace(
            ordinal=index, name="V100", bus_id=str(index), architecture=70, total_bytes=32 * GIB, drives_display=False
        )
        for index in range(2)
    ]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(_core, "find_cards", lambda: SimpleNamespace(cards=cards))
    monkeypatch.setattr(
        _cards, "free_bytes", lambda bus_id: free_gib and int((free_gib if bus_id == "1" else 32) * GIB)
    )
    found = plan(model("Qwen3-32B-AWQ"), "--tp 2")
    assert found.device_bytes == int((free_gib or 32) * GIB) - _cards.context_bytes(70) - _cards.NCCL_BYTES
    assert ("not known" in table(model("Qwen3-32B-AWQ"))) == (free_gib is None)


def row(name, text):
    """The cells of that row of a pipeline's table."""
    return re.split(r" {2,}", re.search(rf"(?m)^  {name} +(.*)$", text)[1])


def layers_of(text):
    runs = [tuple(map(int, cell.split("-"))) for cell in row("Layers", text)]
    assert [first for first, _ in runs] == [0, *(last + 1 for _, last in runs[:-1])]
    return [last - first + 1 for first, last in runs]


def test_layers_are_split_by_each_cards_memory_and_the_table_shows_each_stage(model, plan, table):
    folder, flags = model("Qwen3-32B-AWQ"), "--gpu 2080ti,v100-32gb,2080ti --pp 3"
    found, text = plan(folder, flags), table(folder, flags)
    first, middle, last = layers_of(text)
    assert first + middle + last == 64 and middle > 3 * max(first, last)
    assert row("Of", text) == ["10.57 GiB", "31.73 GiB", "10.57 GiB"]
    assert all(
        0.9 < float(used[:-4]) / float(size[:-4]) <= 1
        for used, size in zip(row("Total", text), row("Of", text), strict=True)
    )
    assert "NCCL" not in text
    assert found.kv_bytes_per_token in [layers * 8 * 128 * 2 * 2 for layers in (first, middle, last)]
    assert found.weights_bytes + found.workspace_bytes + found.cache_bytes < found.device_bytes


def test_a_size_for_each_card_limits_it_or_describes_a_refit(model, table):
    folder = model("Qwen3-32B-AWQ")
    text = table(folder, "--gpu 2080ti --gpu-memory 22GiB,11GiB,6GiB --pp 3")
    assert row("Of", text) == ["21.57 GiB", "10.57 GiB", "10.57 GiB"]
    assert row("gpu_memory allows", text) == ["21.32 GiB", "10.32 GiB", "6.00 GiB"]
    assert layers_of(text) == sorted(layers_of(text), reverse=True)
    assert row("Of", table(folder, "--gpu v100-32gb,2080ti --gpu-memory 22GiB --pp 2")) == ["31.73 GiB", "10.57 GiB"]


@pytest.mark.parametrize(
    ("name", "flags", "one_of_them"),
    [
        ("Qwen3-32B-AWQ", "--gpu 2080ti,2080ti,2080ti", "--pp 3"),
        ("Qwen3.6-27B-AWQ", "--gpu v100-32gb,2080ti,2080ti", "--pp 3"),  # it fits on the first, too
        ("Qwen3-32B-AWQ", "--gpu 2080ti --gpu-memory 11GiB,22GiB,11GiB", "--pp 3"),
        ("Qwen3-32B-AWQ", "--gpu 2080ti,v100-32gb", "--devices 1"),
        ("Qwen3-32B", "--gpu v100-32gb,2080ti,v100-32gb,2080ti", "--tp 2 --pp 2 --devices 0,2,1,3"),
        ("Qwen3-32B", "--gpu 2080ti,2080ti,2080ti", "--quantize int4 --pp 3"),
        ("Qwen3-32B-AWQ", "--gpu 2080ti --pp 3 --gpu-memory 4GiB,4GiB,4GiB", "--gpu-memory 10568MiB,10568MiB,10568MiB"),
    ],
)
def test_a_list_of_cards_gets_layouts_that_work(model, plan, name, flags, one_of_them):
    suggestions = plan(model(name), flags).suggestions
    assert one_of_them in suggestions
    for suggestion in suggestions:
        found = plan(model(name), f"{flags} {suggestion}")
        assert found.fits and found.session_len >= 4096, suggestion


def test_a_tp_that_does_not_divide_is_told_a_layout_that_does(model, plan, table):
    folder, flags = model("Qwen3-32B-AWQ"), "--gpu 2080ti,2080ti,2080ti --tp 3"
    assert re.search(r"the sizes that work are 1, 2, 4.*:\n(  .*\n)*  --tp 1 --pp 3\n", table(folder, flags))
    assert plan(folder, f"{flags} --tp 1 --pp 3").fits


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu t4,t4 --pp 3", "pp=3 needs 3 cards, but --gpu lists 2"),
        ("--gpu t4,t4 --devices 2", "--devices needs 3 cards"),
        ("--gpu t4,t4 --gpu-memory 1GiB,1GiB,1GiB", "--gpu-memory needs 3 cards"),
        ("--gpu t4 --pp 3 --gpu-memory 1GiB,1GiB", "one for each of the pp=3 ranks"),
        ("--gpu t4 --pp 65", "64 layers cannot be split among 65 stages"),
    ],
)
def test_a_layout_that_makes_no_sense_is_named(model, table, flags, cause):
    assert cause in table(model("Qwen3-32B-AWQ"), flags)


def test_an_engine_refuses_sizes_for_more_ranks_than_it_has(tiny):
    with pytest.raises(Error, match="gpu_memory gives 2 sizes"):
        Engine(tiny, device="cpu", gpu_memory=["1GiB", 2**30])


def test_on_the_cpu_it_has_the_memory_that_an_engine_finds(model, plan):
    found = plan(model("Qwen3-32B"), "--device cpu --gpu-memory 1GiB --tp 2")
    assert (found.fits, found.device_bytes) == (
        False,
        min(GIB, _core.Backend(_core.BackendKind.cpu).free_bytes()[0] // 2),
    )


def test_headers_refine_the_plan_where_the_weights_are_there(tmp_path, plan):
    checkpoint = write_checkpoint(tmp_path, quantization=Quantization("awq", dense=("lm_head", "mlp")))
    stored = plan(tmp_path, "--gpu t4").weights_bytes
    silent = checkpoint.config["quantization_config"] | {"modules_to_not_convert": []}
    edit_json(tmp_path / "config.json", quantization_config=silent)
    assert plan(tmp_path, "--gpu t4").weights_bytes == stored
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert plan(tmp_path, "--gpu t4").weights_bytes < stored


def test_an_engine_logs_the_same_table(tiny, table, caplog):
    with caplog.at_level(logging.INFO, "turbo"):
        Engine(tiny, device="cpu", cache_tokens=4096, threads=1).close()
    (logged,) = [record.message for record in caplog.records if record.message.startswith("Memory plan")]
    printed = table(tiny, "--device cpu --cache-tokens 4096 --threads 1")
    assert logged.splitlines()[1:] == printed.splitlines()[1:]  # the first line has the memory that is free


def test_a_context_that_memory_shortens_is_logged_at_the_default_level_with_the_reason(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, max_position_embeddings=2**20).folder
    with caplog.at_level(logging.WARNING, "turbo"), Engine(folder, device="cpu", gpu_memory="64MiB") as engine:
        chosen = engine._runtime.plan.session_len
    assert re.search(rf"session_len was lowered from the model's 1048576 to {chosen}: .* of weights in 64", caplog.text)


def test_a_card_that_is_not_known_is_refused_with_those_that_are(model, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(model("Qwen3-32B")), "--gpu", "v200"])
    assert "v100-32gb" in capsys.readouterr().err
    assert main(["plan", str(model("Qwen3-32B")), "--gpu", "t4", "--device", "cpu"]) == 1
