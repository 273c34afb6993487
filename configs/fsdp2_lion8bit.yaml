# Lion keeps one moment, and wants a lower rate than AdamW.
strategy: fsdp2
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantLion
  params: {lr: 5e-4, weight_decay: 0.1, bits: 8}
