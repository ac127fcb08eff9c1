"""The multi-token-prediction head against a torch oracle, since verification would hide a wrong one."""

import dataclasses
import select

import numpy as np
import pytest
from support.checkpoints import TOKENS, Quantization
from support.drafts import write_with_head
from support.engines import random_prompt
from support.experts import write_hybrid_experts
from support.ranks import ranks_on
from support.rounding import unrounded

import turbo
from turbo import _core
from turbo._device import open_device
from turbo._plan import make_plan, open_configured
from turbo.convert.cli import main

PROMPT = random_prompt(70)
FIELDS = {"speculative": "mtp", "speculative_num_draft_tokens": 3, "session_len": 128, "max_batch_size": 2}
FIELDS |= {"max_prefill_token_num": 23, "cache_tokens": 4096}

# As the hybrid's own bounds, for its four layers and the head's one, which also rounds its two inputs.
BOUNDS = {"cuda": 2 * (5 * (6 + 8 + 20)) ** 0.5 * 2**-10 / 12**0.5, "cpu": 2 * 6**0.5 * 2**-10 / 12**0.5}


def probe(folder, device, *, small_copy=False):
    """The prompt with two greedy tokens, three drafts, and their logits."""
    config = turbo.EngineConfig(device=device, **FIELDS)
    model, opened = open_configured(folder, config), open_device(config)
    with model.weights() as weights:
        spec = weights.spec
        assert spec.mtp.head.bits == 4
        spec = spec if small_copy else dataclasses.replace(spec, mtp=dataclasses.replace(spec.mtp, head=None))
        plan = make_plan(model, spec, config, opened.room)
        tokens, logits = _core.probe_drafts(spec.to_core(TOKENS, None), plan, opened.backend, weights.read, PROMPT)
    return PROMPT + tokens[:2], tokens[2:], np.reshape(logits, (3, -1))


def errors(checkpoint, tokens, drafts, logits):
    expected = checkpoint.drafter()(tokens, drafts[:-1])
    assert drafts == logits[:, :TOKENS].argmax(axis=1).tolist()
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    "options",
    [{}, {"tie_word_embeddings": True, "nested": False}, {"write": write_hybrid_experts}],
    ids=["dense", "tied", "experts"],
)
def test_each_rounds_logits_are_the_oracles(tmp_path, device, options):
    checkpoint = write_with_head(tmp_path, **options)
    assert errors(checkpoint, *probe(tmp_path, device)).max() < BOUNDS[device]


def test_a_quantised_head_and_a_converted_folder_give_them_too(tmp_path):
    checkpoint = write_with_head(tmp_path / "model", quantization=Quantization("awq", dense=("lm_head", "in_proj")))
    main([str(checkpoint.folder), str(tmp_path / "converted")])
    with unrounded():
        assert errors(checkpoint, *probe(tmp_path / "converted", "cpu")).max() < BOUNDS["cpu"]


def test_the_small_copy_of_the_output_head_adds_only_its_rounding(tmp_path, device):
    """Fourteen steps span a group's 5.6 deviations, so a weight is off by 0.4 / sqrt(12) of one."""
    checkpoint = write_with_head(tmp_path)
    found = errors(checkpoint, *probe(tmp_path, device, small_copy=True))
    assert found.min() > 0.03 and found.max() < 1.3 * 0.4 / 12**0.5


class Recorder:
    """A guide that allows every token, and notes the drafts that it is offered after each number of them."""

    def __init__(self, offers, tokens=(), drafts=None):
        self.offers, self.tokens, self.drafts = offers, list(tokens), drafts

    def mask(self):
        return np.full(-(-TOKENS // 32), 2**32 - 1, np.uint32)

    def advance(self, token):
        (self.tokens if self.drafts is None else self.drafts).append(token)

    def fork(self):
        return Recorder(self.offers, drafts=self.offers.setdefault(tuple(self.tokens), []))


def test_the_heads_pages_are_right_after_hits_misses_and_a_cached_prefix(tmp_path, device):
    """Each draft is the oracle's best, within rounding. The output head is stored in 8 bits, so it has no copy."""
    only_head = Quantization("gptq", bits=8, dense=("layers", "mtp"))
    checkpoint = write_with_head(tmp_path, memory=0.1, quantization=only_head, nested=False)
    drafter, request = checkpoint.drafter(), _core.Request()
    request.prompt, request.max_new_tokens = PROMPT, 24
    with turbo.Engine(tmp_path, **ranks_on(device, 2 if device == "cpu" else 1), **FIELDS) as engine:
        for cached in (0, 64):
            offers, outbox, updates = {}, _core.Outbox(), []
            engine._runtime.submit(request, outbox, Recorder(offers))
            while not (updates and updates[-1].finish_reason):
                select.select([outbox], [], [])
                updates += outbox.take()
            assert updates[-1].cached_tokens == cached and len(offers) > 4
            for tokens, drafts in offers.items():
                logits = drafter([*PROMPT, *tokens], drafts[:-1])[:, :TOKENS]
                assert (logits.max(axis=1) - logits[range(len(drafts)), drafts]).max() < 0.05
        stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
