"""The CPU's fastest kernels round the inputs of 4-bit and bf16 matrices. Tests hold each path to its own bound."""

import json
import os
from unittest import mock

import numpy as np

# The relative error of one product. For int8, the step is the largest of 32 inputs, about 3 deviations, over 127.
INT8, BFLOAT16 = 3 / 127 / 12**0.5, 2**-7 / 12**0.5


def unrounded(four_bits=True):
    """Engines that start within it round no activation. Only the portable kernels do so for 4-bit weights."""
    return mock.patch.dict(os.environ, TURBO_ISA="scalar" if four_bits else "avx2")


def unrounded_logits(compute, expected, checkpoint, device, fields):
    """The logits that `compute` gives without that rounding. If there may be any, it is first held to its bound."""
    config = json.loads((checkpoint.folder / "config.json").read_text())
    text, scheme = config.get("text_config", config), config.get("quantization_config")
    four_bits = fields.get("quantize") == "int4" or bool(scheme and scheme["quant_method"] != "fp8")
    if device != "cpu" or not (four_bits or "bfloat16" in json.dumps(config)):
        return compute()
    # A layer has four products in a row, and their errors are independent. DeltaNet multiplies five outputs of one
    # together, which makes eight. The bound is twice the sum, and is for nine tokens in ten: a few magnify their error.
    roundings = (8 if "linear_key_head_dim" in text else 4) * text["num_hidden_layers"] + 1
    errors = np.linalg.norm(compute() - expected, axis=1) / np.linalg.norm(expected, axis=1)
    bound = 2 * roundings**0.5 * (INT8 if four_bits else BFLOAT16)
    assert np.quantile(errors, 0.9) < bound
    with unrounded(four_bits):
        return compute()


def golden_errors(replies, cases):
    """The errors of the goldens' top five logprobs, for as long as each reply follows its golden."""
    errors = []
    for case, reply in zip(cases, replies, strict=True):
        steps = zip(reply.token_ids, case["greedy_ids"], reply.logprobs, case["top_logprobs"], strict=True)
        for token, golden_token, logprobs, best in steps:
            errors += [abs(logprobs[other] - logprob) for other, logprob in best]
            if token != golden_token:
                break  # a near tie, or the errors will show; the rest has another context
    assert len(errors) > 0.5 * sum(len(best) for case in cases for best in case["top_logprobs"])
    return errors
