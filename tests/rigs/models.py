"""Small models with random weights, for architectures that the test model does not cover."""

import json
import shutil
from pathlib import Path

from tests.rigs.server import model_path


def _save(model, folder):
    model.save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Path(model_path()) / name, folder)
    return str(folder)


def save_recurrent_model(folder):
    """An LFM2, whose convolution layers carry a state from token to token."""
    import torch
    from transformers import Lfm2Config, Lfm2ForCausalLM

    torch.manual_seed(0)
    config = Lfm2Config(
        vocab_size=49152,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention"],
        max_position_embeddings=1024,
        initializer_range=0.3,
        tie_word_embeddings=False,
    )
    return _save(Lfm2ForCausalLM(config), folder)


def save_random_model(folder, model_type, **shape):
    """Two layers, with weights large enough that the output depends on the context."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 49152}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = AutoConfig.for_model(model_type, initializer_range=0.2, **sizes | heads | shape)
    torch.manual_seed(0)
    return _save(AutoModelForCausalLM.from_config(config), folder)


def save_lora_adapter(folder):
    """An adapter for the test model that changes nothing."""
    import torch
    from safetensors.torch import save_file

    base = json.loads((Path(model_path()) / "config.json").read_text())
    size, rank = base["hidden_size"], 8
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": torch.zeros(
            shape
        )
        for layer in range(base["num_hidden_layers"])
        for half, shape in (("A", (rank, size)), ("B", (size, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
