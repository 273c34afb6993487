# Forward and backward in fp16, with dynamic loss scaling.
strategy: fsdp2
precision: fp16
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8}
