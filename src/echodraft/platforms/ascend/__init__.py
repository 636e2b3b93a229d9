"""What SGLang lacks for NGRAM on Ascend NPUs. Nothing here imports `torch_npu`."""
