"""Times `grpo-jax train` on one accelerator, offline, with random weights in real models' shapes.

    python experiments/benchmarks/accelerator.py qwen smol w2 --generate
    python experiments/benchmarks/accelerator.py qwen --config.model.attention=portable

Every rollout has the same length, so the bytes that decoding must read are known beforehand.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import workloads
from flax import traverse_util

from grpo_jax.models import weights
from grpo_jax.models.architecture import from_config
from grpo_jax.models.tokenizer import WordTokenizer

GROUP, STEPS = 8, 4
_SIZES = "vocab_size num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim"


@dataclasses.dataclass(frozen=True)
class Shape:
    """A model's family and sizes (`_SIZES`, then the MLP's width), and a step's batch."""

    family: str
    sizes: tuple[int, ...]
    prompts: int
    prompt_tokens: int
    new_tokens: int
    kl: float

    @property
    def config(self) -> dict[str, Any]:
        sizes = dict(zip([*_SIZES.split(), "intermediate_size"], self.sizes, strict=True))
        return sizes | {
            "model_type": self.family,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": True,
            "eos_token_id": 0,
        }

    def decoded_bytes(self) -> float:
        """The least that a step's decoding reads: for each token, the weights and the KV cache."""
        a = from_config(self.config, "benchmark")
        parameters = sum(x.size for x in jax.tree.leaves(weights.shapes_of(a)))
        cached = self.prompts * (self.prompt_tokens + GROUP * self.new_tokens / 2)
        per_token = parameters + cached * 2 * a.layers * a.kv_heads * a.head_size
        return 2 * per_token * self.new_tokens


_QWEN3_0_6B = (151936, 28, 1024, 16, 8, 128, 3072)
SHAPES = {
    "qwen": Shape("qwen3", _QWEN3_0_6B, 16, 128, 512, kl=0.0),
    "qwen-long": Shape("qwen3", _QWEN3_0_6B, 4, 512, 4096, kl=0.0),
    "smol": Shape("llama", (49152, 30, 576, 9, 3, 64, 1536), 2, 96, 64, kl=0.04),  # as W1
    "w2": Shape("llama", (32, 4, 128, 4, 4, 32, 512), 32, 12, 8, kl=0.04),
}


def write_model(shape: Shape, folder: Path) -> None:
    """A Hugging Face folder with one word for each token, and a file of prompts."""
    rng, a = np.random.default_rng(0), from_config(shape.config, "benchmark")
    tensors = {}
    for name, like in traverse_util.flatten_dict(weights.shapes_of(a)).items():
        value = np.ones(like.shape, np.float32)
        if name[-1] != "scale":
            value = 0.07 * (rng.random(like.shape, np.float32) - 0.5)
        layers = enumerate(value) if name[0] == "layers" else [(None, value)]
        tensors |= {weights.tensor_name(name, i): part for i, part in layers}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    words = [f"w{i}" for i in range(1, a.vocab_size)]
    WordTokenizer(words).save(folder)
    prompts = rng.choice(words, (STEPS * shape.prompts, shape.prompt_tokens))
    rows = [json.dumps({"prompt": " ".join(prompt)}) + "\n" for prompt in prompts]
    (folder / "prompts.jsonl").write_text("".join(rows))
    (folder / "config.json").write_text(json.dumps(shape.config))  # last: it marks a whole folder


def train(shape: Shape, folder: Path, flags: list[str]) -> list[dict[str, Any]]:
    """Runs the command, and returns its metrics."""
    settings = {
        "steps": STEPS,
        "model.name": folder,
        "task.train_file": folder / "prompts.jsonl",
        "task.rewards": f"{workloads.__file__}:checksum",
        "rollout.prompts_per_step": shape.prompts,
        "rollout.group_size": GROUP,
        "rollout.max_new_tokens": shape.new_tokens,
        "rollout.ignore_stop": True,
        "loss.kl_coef": shape.kl,
        "optimizer.learning_rate": workloads.LEARNING_RATE,
        "eval.every": 0,
        "checkpoint.every": 0,
    }
    named = {f"--config.{key}": value for key, value in settings.items()}
    named |= dict(flag.split("=", 1) for flag in flags)
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "grpo_jax", "train", "--config=files"]
        command += [f"--workdir={workdir}", *(f"{key}={value}" for key, value in named.items())]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return list(map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines()))


def summarize(
    shape: Shape, lines: list[dict[str, Any]], bandwidth: float, flops: float
) -> dict[str, float]:
    def median(name: str) -> float:
        return statistics.median(line[name] for line in lines[1:])

    sampling, update = median("collect_seconds"), median("update_seconds")
    passes = 3 + bool(shape.kl)  # forward, backward and the reference, beside one for sampling
    return {
        "step s": median("step_seconds"),
        "sampling s": sampling,
        "update s": update,
        "first step s": lines[0]["step_seconds"],
        "of bandwidth": shape.decoded_bytes() / bandwidth / sampling,
        "update utilisation": median("model_flops") * passes / (passes + 1) / flops / update,
        "sampler gap": median("sampler_gap"),
    }


def generate_seconds(shape: Shape, folder: Path) -> float:
    """Transformers' `generate` on the same batch, in bfloat16 and without top-k."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(device)
    size = (shape.prompts * GROUP, shape.prompt_tokens)
    prompts = torch.randint(1, model.config.vocab_size, size, device=device)
    for tokens in (4, shape.new_tokens):  # the first call warms up
        started = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompts, do_sample=True, top_k=0, pad_token_id=0, **lengths).cpu()
    seconds = time.perf_counter() - started
    del model
    torch.cuda.empty_cache()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--models", type=Path, default=Path("runs/random-models"))
    parser.add_argument("--bandwidth", type=float, default=3.35, help="TB/s; an H100's by default")
    parser.add_argument("--tflops", type=float, default=989, help="bfloat16; an H100's by default")
    parser.add_argument("--generate", action="store_true", help="also time Transformers")
    args, flags = parser.parse_known_args()
    jax.config.update("jax_platforms", "cpu")  # the accelerator is left to the trainer
    for name in args.shapes:
        shape, folder = SHAPES[name], (args.models / name).resolve()
        if not (folder / "config.json").exists():
            write_model(shape, folder)
        started = time.perf_counter()
        lines = train(shape, folder, flags)
        figures = summarize(shape, lines, args.bandwidth * 1e12, args.tflops * 1e12)
        figures["process s"] = time.perf_counter() - started
        if args.generate:
            figures["generate s"] = generate_seconds(shape, folder)
        print(name, *flags, *(f"| {key} {value:.3g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
