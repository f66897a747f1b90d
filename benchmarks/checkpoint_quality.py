"""Converts SmolLM2-135M-Instruct, and runs each result in transformers. Needs the extra `interop`.

The perplexity is that of 8192 tokens of Python's own reference manual, in windows of 512.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from timing import machine
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@torch.no_grad()
def describe(folder: Path) -> str:
    tokenizer, model = (
        each.from_pretrained(folder) for each in (AutoTokenizer, AutoModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    text = "\n".join(topics[name] for name in sorted(topics))
    windows = torch.tensor(tokenizer(text)["input_ids"][:8192]).reshape(-1, 1, 512)
    perplexity = torch.stack([model(each, labels=each).loss for each in windows]).mean().exp()
    megabytes = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
    return f"{megabytes:.0f} MB, perplexity {perplexity:.2f}, {answer!r}"


def main() -> None:
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    print(f"{machine()}, Python {sys.version.split()[0]}")
    print(f"bfloat16: {describe(source)}")
    with tempfile.TemporaryDirectory() as scratch:
        for format in ("mxfp8", "nvfp4", "mxfp4"):
            target = Path(scratch, format)
            command = ["-m", "jax_mxquant", "convert", source, target, "--format", format]
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            print(f"{format}: {time.perf_counter() - start:.1f} s, {describe(target)}")


if __name__ == "__main__":
    main()
