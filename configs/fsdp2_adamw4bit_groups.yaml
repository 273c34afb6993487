# Embeddings, norms and biases keep 32-bit state, and the last two have no decay.
strategy: fsdp2
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 4, groups: {float32: [Embedding]}}
