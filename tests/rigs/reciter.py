"""A real model that gives one answer to every chat, so that a server's parsers have work."""

from tests.rigs.answers import END


def save_reciter(folder, pieces):
    """Each of `pieces` is a token that the next follows. Any other token starts the answer."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_tokens(pieces)
    template = "{% for message in messages %}> {{ message.content }}{% endfor %}> "
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=END, chat_template=template
    )
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.zero_()
    # A token's embedding is the axis of its place in the answer, which the head reads.
    ids, axes = tokenizer.convert_tokens_to_ids([*pieces, END]), torch.eye(config.hidden_size)
    model.model.embed_tokens.weight[:] = axes[0]
    model.model.embed_tokens.weight[ids] = axes[1 : len(ids) + 1]
    model.lm_head.weight[ids] = axes[: len(ids)]
    model.save_pretrained(folder)
    return str(folder)
