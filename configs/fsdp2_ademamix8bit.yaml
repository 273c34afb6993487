# AdEMAMix, with its three moments in 8 bits.
strategy: fsdp2
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdEMAMix
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8}
