"""Tiny Qwen3.5 checkpoints with a multi-token-prediction head, and that head in torch."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.checkpoints import Checkpoint
from support.experts import fused
from support.hybrids import write_hybrid

_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")


@dataclass
class WithHead(Checkpoint):
    head: dict  # the float32 values of mtp.*, which `weights` lacks

    def drafter(self):
        """A function of some tokens and the drafts that follow them, which gives the logits of those and of one more.

        The head is a decoder of one attention layer. At each position it takes the next token's embedding and the
        model's normed state, each normed again, through one matrix. Past the tokens, the state is its own output.
        """
        torch = pytest.importorskip("torch")
        model = self.oracle()
        own = {name.replace("mtp.", "model."): value for name, value in self.head.items() if "fc" not in name}
        shared = {name: self.weights[name] for name in ("model.embed_tokens.weight",)}
        config = self.config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        decoder = Checkpoint(self.folder, config, fused(own) | shared).oracle().model
        weights = {name: torch.from_numpy(value) for name, value in self.head.items()}

        def normed(x, name):
            size = (x.pow(2).mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
            return x / size * (1 + weights[f"mtp.pre_fc_norm_{name}.weight"])

        def logits(tokens, drafts=()):
            states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
            for count in range(len(drafts) + 1):
                embeddings = model.model.embed_tokens(torch.tensor([[*tokens[1:], *drafts[:count]]]))
                mixed = torch.cat([normed(embeddings, "embedding"), normed(states, "hidden")], -1)
                outputs = decoder(inputs_embeds=mixed @ weights["mtp.fc.weight"].T).last_hidden_state
                states = torch.cat([states, outputs[:, -1:]], 1)
            return model.lm_head(states[0, len(tokens) - 1 :]).numpy()

        return logits


def write_with_head(folder, *, memory=None, write=write_hybrid, **options):
    """The head is random, unless `memory` scales down every layer's output.

    The next token then depends mostly on the last. So answers repeat themselves, and a head that passes the embedding
    on is often right: always at 0, and seldom at 1.
    """

    def edit(weights, config):
        rng, hidden = np.random.default_rng(7), config["hidden_size"]
        last = f"model.layers.{config['num_hidden_layers'] - 1}."
        head = {name.replace(last, "mtp.layers.0."): rng.permutation(weights[name]) for name in weights if last in name}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        head |= {f"mtp.{name}.weight": rng.uniform(-0.4, 0.4, hidden) for name in norms}
        head["mtp.fc.weight"] = rng.standard_normal((hidden, 2 * hidden)) / (2 * hidden) ** 0.5
        if memory is None:
            return weights | head
        head["mtp.fc.weight"] = np.eye(hidden, 2 * hidden) / (1 + head["mtp.pre_fc_norm_embedding.weight"])[:, None]
        head["mtp.norm.weight"] = weights["model.norm.weight"]
        return {name: value * (memory if name.endswith(_OUTPUTS) else 1) for name, value in (weights | head).items()}

    written = write(folder, edit=edit, mtp_num_hidden_layers=1, **options)
    head = {name: written.weights.pop(name) for name in list(written.weights) if name.startswith("mtp.")}
    return WithHead(written.folder, written.config, written.weights, head)
