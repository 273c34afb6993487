# bf16 weights with 8 correction bits, and no float32 copy.
strategy: fsdp2
precision: pure_bf16
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8, master_bits: 24}
