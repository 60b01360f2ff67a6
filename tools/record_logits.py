"""Records a checkpoint's logits with `transformers` in f32, to compare a container against.

The output holds `tokens` (I32 [T]) and `logits` (F32 [T, vocabulary]); row t follows tokens 0 to t.
No BOS or chat template is added, and the whole model is held in memory at four bytes a weight.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def token_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder in the published layout")
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--ids", type=token_ids, help="token ids, such as 1,2,3")
    prompt.add_argument("--file", type=Path, help="UTF-8 text, for the checkpoint's tokenizer")
    parser.add_argument("--max-tokens", type=positive_integer, help="keep only the first N tokens")
    return parser


def tokenize(checkpoint: Path, file: Path) -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    # Read as bytes, so that line ends reach the tokenizer as they are.
    text = file.read_bytes().decode("utf-8-sig")
    return list(tokenizer.encode(text, add_special_tokens=False))


def record(checkpoint: Path, tokens: list[int], out: Path) -> None:
    config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    vocabulary = config.get_text_config().vocab_size
    if not tokens or not all(0 <= token < vocabulary for token in tokens):
        raise ValueError(f"the prompt needs at least one token, and ids from 0 to {vocabulary - 1}")
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, config=config, dtype=torch.float32, trust_remote_code=False
    )
    with torch.inference_mode():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    save_file({"tokens": torch.tensor(tokens, dtype=torch.int32), "logits": logits.contiguous()}, out)


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    for folder in (args.checkpoint, args.out.parent):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    try:
        tokens = args.ids or tokenize(args.checkpoint, args.file)
        record(args.checkpoint, tokens[: args.max_tokens], args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
