"""Writes fixtures/granite-tiny: random weights in the published layout, and `transformers`' f64 outputs."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GraniteMoeForCausalLM

FOLDER = Path(__file__).resolve().parent.parent / "fixtures" / "granite-tiny"
VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS = 515, 128, 3, 4, 2
EXPERTS, CHOSEN, EXPERT_WIDTH = 12, 4, 32
GREEDY_STEPS = 16
# Wide enough that f32 rounding changes no expert and no greedy token.
MIN_ROUTER_MARGIN, MIN_LOGIT_GAP = 5e-4, 1e-2
GENERATION_CONFIG = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
CONFIG = GENERATION_CONFIG | {
    "architectures": ["GraniteMoeForCausalLM"],
    "attention_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "intermediate_size": EXPERT_WIDTH,
    "logits_scaling": 1.5,
    "max_position_embeddings": 131072,
    "model_type": "granitemoe",
    "num_attention_heads": HEADS,
    "num_experts_per_tok": CHOSEN,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": KV_HEADS,
    "num_local_experts": EXPERTS,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
}


class KeepFloat64(TorchFunctionMode):
    """Turns the model's own casts to f32 (in norms, rotary angles and softmax) into casts to f64."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        def widen(value: object) -> object:
            return torch.float64 if value is torch.float32 else value

        if func is Tensor.float:
            func = Tensor.double
        return func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})


def random_weights(rng: np.random.Generator) -> dict[str, Tensor]:
    def matrix(*shape: int, gain: float = 1.0) -> Tensor:
        return torch.tensor(rng.normal(0, gain / shape[-1] ** 0.5, shape))

    def norm() -> Tensor:
        return torch.tensor(rng.uniform(0.5, 1.5, WIDTH))

    embeddings = matrix(VOCABULARY, WIDTH, gain=2)
    embeddings[::8] /= 256  # Small rows make a wrong epsilon show.
    # Without mixed signs, the tied head would only ever repeat its input token.
    final_norm = 1.5 * norm() * torch.tensor(rng.choice([-1, 1], WIDTH))
    weights = {"model.embed_tokens": embeddings, "model.norm": final_norm}
    kv_width = WIDTH // HEADS * KV_HEADS
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(WIDTH, WIDTH, gain=1.5),
            "self_attn.k_proj": matrix(kv_width, WIDTH, gain=1.5),
            "self_attn.v_proj": matrix(kv_width, WIDTH),
            "self_attn.o_proj": matrix(WIDTH, WIDTH, gain=3),
            "post_attention_layernorm": norm(),
            "block_sparse_moe.router.layer": matrix(EXPERTS, WIDTH, gain=1.5),
            "block_sparse_moe.input_linear": matrix(EXPERTS, 2 * EXPERT_WIDTH, WIDTH),
            "block_sparse_moe.output_linear": matrix(EXPERTS, WIDTH, EXPERT_WIDTH, gain=5),
        }
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor.bfloat16() for name, tensor in weights.items()}


class Recorder:
    """Runs the saved checkpoint, keeping what its modules return and the smallest router margin."""

    def __init__(self) -> None:
        self.model: Any = GraniteMoeForCausalLM.from_pretrained(
            FOLDER, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
        )
        assert self.model.model.rotary_emb.inv_freq.dtype == torch.float64
        self.margin = float("inf")
        self.seen: dict[str, list[Tensor]] = defaultdict(list)
        self.watch("final", self.model.model.norm)
        for layer in self.model.model.layers:
            self.watch("hidden", layer)
            self.watch("attn_out", layer.self_attn)
            self.watch("ffn_out", layer.block_sparse_moe)
            layer.block_sparse_moe.router.register_forward_hook(self.on_route)

    def watch(self, name: str, module: torch.nn.Module) -> None:
        def keep(_module: object, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            self.seen[name].append((output[0] if isinstance(output, tuple) else output)[0])

        module.register_forward_hook(keep)

    def on_route(self, _module: object, _inputs: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        scores, weights, experts = output
        assert scores.dtype == torch.float64
        self.margin = min(self.margin, smallest_gap(scores, CHOSEN))
        ascending, order = experts.sort()
        self.seen["experts"].append(ascending)
        self.seen["expert_weights"].append(weights.gather(1, order))

    def logits(self, tokens: list[int]) -> Tensor:
        self.seen.clear()
        rows: Tensor = self.model(torch.tensor([tokens]), use_cache=False).logits[0]
        return rows


def smallest_gap(rows: Tensor, rank: int) -> float:
    """The least by which any row's `rank`-th largest value leads its next."""
    top = rows.topk(rank + 1).values
    return float((top[:, -2] - top[:, -1]).min())


def golden_outputs(recorder: Recorder, rng: np.random.Generator) -> dict[str, Tensor]:
    golden = {}
    for length in (1, 150, 19):
        tokens = rng.integers(VOCABULARY, size=length).tolist()
        golden[f"p{length}.tokens"] = torch.tensor(tokens)
        golden[f"p{length}.logits"] = recorder.logits(tokens)
    golden |= {f"p19.{name}": torch.stack(parts).squeeze(0) for name, parts in recorder.seen.items()}
    rows = []
    for _ in range(GREEDY_STEPS):
        rows.append(recorder.logits(tokens)[-1])
        tokens.append(int(rows[-1].argmax()))
    return golden | {"greedy.tokens": torch.tensor(tokens[19:]), "greedy.logits": torch.stack(rows)}


def write_json(name: str, value: object, indent: int | None = 2) -> None:
    (FOLDER / name).write_text(json.dumps(value, indent=indent, sort_keys=True) + "\n", encoding="utf-8")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    write_json("config.json", CONFIG)
    write_json("generation_config.json", GENERATION_CONFIG)
    for seed in itertools.count():
        rng = np.random.default_rng(seed)
        save_file(random_weights(rng), FOLDER / "model.safetensors", metadata={"format": "pt"})
        with torch.no_grad(), KeepFloat64():
            recorder = Recorder()
            golden = golden_outputs(recorder, rng)
        logit_gap = smallest_gap(golden["greedy.logits"], 1)
        if recorder.margin > MIN_ROUTER_MARGIN and logit_gap > MIN_LOGIT_GAP:
            break
    narrowed = {name: t.float() if t.is_floating_point() else t.int() for name, t in golden.items()}
    save_file(narrowed, FOLDER / "golden.safetensors")
    summary = {
        "model_type": "granitemoe",
        "seed": seed,
        "prompts": {name: golden[f"{name}.tokens"].tolist() for name in ("p1", "p19", "p150")},
        "greedy": {"tokens": golden["greedy.tokens"].tolist(), "min_top2_logit_gap": logit_gap},
        "moe_layers": list(range(LAYERS)),
        "min_router_margin": recorder.margin,
        "logits_rms": float(golden["p150.logits"].square().mean().sqrt()),
    }
    write_json("golden.json", summary, indent=None)


if __name__ == "__main__":
    main()
