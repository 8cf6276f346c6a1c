"""Fine-tunes distilgpt2 with LoRA on the roles of a play. Each role is a client, and only the adapters are exchanged.

    pip install ".[lora]"
    python examples/lora_shakespeare.py input.txt

The text has a line `ROLE:` before each speech, as Andrej Karpathy's Tiny Shakespeare has. The model is downloaded
from Hugging Face once (350 MB). If the script is stopped, the same command goes on from its checkpoint.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fedweave as fw

MODEL = "distilbert/distilgpt2"


def adapted_model() -> torch.nn.Module:
    """peft freezes all but the adapters, and fedweave neither copies nor sends what is frozen."""
    adapters = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False), adapters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    options = parser.parse_args()

    # The roles that it is tested on never train.
    data = fw.load_clients(options.text, tokenizer=MODEL, context=64, test_clients=0.05, match_case=True)
    torch.manual_seed(0)
    model = adapted_model()
    method = fw.Method(schedule=fw.Sync(cohort=4), local=fw.LocalTorch(optimizer="adamw", lr=1e-3, batch_size=4))

    def show(row: dict) -> None:
        if row["test_loss"] is not None:
            print(f"Round {row['round']}: loss {row['test_loss']:.3f}, accuracy {row['accuracy']:.3f}", flush=True)

    print(f"{len(data.train)} roles train, and {len(data.test)} test")
    show(fw.evaluate(model, data) | {"round": 0})
    result = fw.simulate(
        model, data, method=method, rounds=options.rounds, eval_every=4, on_round=show, checkpoint=options.out
    )

    sent, whole = result.figures["bytes_sent"] / result.figures["trips"] / 2, 4 * model.num_parameters()
    print(f"A client sends {sent / 1e6:.2f} MB a turn; the whole model has {whole / 1e6:.0f} MB")
    result.model.save_pretrained(options.out / "adapters")
    result.report().save(options.out / "report.html")


if __name__ == "__main__":
    main()
