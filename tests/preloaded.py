"""Imported once, by the process that forks the ranks. None of this starts a thread."""

import gc
import importlib
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")
for name in (
    "dsquant",
    "pytest",
    "torch._inductor.compile_fx",  # which deepspeed.initialize imports
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
gc.freeze()  # DeepSpeed collects often, and each time would walk all of this
