"""The models that cannot take NGRAM on an NPU."""

from sglang.srt.configs.model_config import ModelConfig, is_deepseek_v4


def why_unsupported(model_config: ModelConfig) -> str | None:
    """Why NGRAM cannot serve a model on an NPU, if that is so."""
    if is_deepseek_v4(model_config.hf_config):
        return "SGLang's NGRAM worker does not allocate the compressed KV of DeepSeek-V4"
    if getattr(model_config.hf_text_config, "ple_layer_ids", None):
        return "Qwen4's per-layer embeddings (PLE) keep a history that NGRAM cannot roll back"
    return None
