# FullyShardedDataParallel, on flat parameters, computing in bf16.
strategy: fsdp1
use_orig_params: false
precision: bf16
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8}
