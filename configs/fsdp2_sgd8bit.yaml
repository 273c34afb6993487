# SGD, with its momentum in 8 bits.
strategy: fsdp2
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantSGD
  params: {lr: 0.1, momentum: 0.9, bits: 8}
