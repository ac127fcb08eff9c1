"""Small trained tokenizers, in the layouts that real checkpoints have."""

import io
import json

import sentencepiece
import tokenizers as tk

CORPUS = [
    "The quick brown fox jumps over the lazy dog.",
    "Why is the sky blue? Because the air scatters the blue light.",
    "def main():\n    print('hello,  world')\n\n",
    "你好，世界。 Grüße aus Köln!",
]
MARKS = ["<|im_start|>", "<|im_end|>"]


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_byte_level(folder, **settings):
    """Like Llama 3's and Qwen's."""
    tokenizer = tk.Tokenizer(tk.models.BPE())
    tokenizer.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tk.decoders.ByteLevel()
    alphabet = tk.pre_tokenizers.ByteLevel.alphabet()
    trainer = tk.trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", *MARKS])
    tokenizer.add_tokens(["<think>"])
    return _finish(tokenizer, folder, settings)


def write_byte_fallback(folder, **settings):
    """Like Llama 2's and Mistral's tokenizer.json."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz你"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁", "a")]
    words += [left + right for left, right in merges]
    model = tk.models.BPE({word: i for i, word in enumerate(words)}, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tk.Tokenizer(model)
    tokenizer.normalizer = tk.normalizers.Sequence([tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")])
    decoders = tk.decoders
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *MARKS])
    return _finish(tokenizer, folder, settings)


def write_sentencepiece(folder, dummy_prefix=False, **settings):
    """Like InternLM2's: no tokenizer.json, a class that is remote code, and chat marks that rename unused pieces."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=proto,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[UNUSED_TOKEN_0]", "[UNUSED_TOKEN_1]"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "tokenization_internlm2.py").write_text("raise SystemExit('remote code ran')")
    added = {0: "<unk>", 1: "<s>", 2: "</s>", 3: MARKS[0], 4: MARKS[1], 350: "<img>"}
    write_settings(
        folder,
        tokenizer_class="InternLM2Tokenizer",
        auto_map={"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
        added_tokens_decoder={i: {"content": text, "special": True} for i, text in added.items()},
        bos_token="<s>",
        eos_token="</s>",
        **settings,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def _finish(tokenizer, folder, settings):
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = tk.processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_settings(folder, **{"bos_token": "<s>", "eos_token": "</s>", **settings})
    return tokenizer
