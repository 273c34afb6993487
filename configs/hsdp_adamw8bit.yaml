# Sharded inside each node and replicated across nodes; shard_size sets another split.
strategy: hsdp
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantAdamW
  params: {lr: 2e-3, weight_decay: 0.01, bits: 8}
