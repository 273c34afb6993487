# LoRA over frozen 4-bit weights, which the all-gather moves packed.
strategy: fsdp2
precision: bf16
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8}
weights: {format: int4, group_size: 64}
lora: {rank: 16, alpha: 32}
