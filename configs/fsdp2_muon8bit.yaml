# Muon for the hidden matrices, and AdamW for the rest. With match_rms_adamw one rate suits both.
strategy: fsdp2
micro_batch_size: 8
accumulation_steps: 1
gradient_clipping: 1.0
warmup_steps: 10
optimizer:
  type: DSQuantMuon
  params: {lr: 2e-3, weight_decay: 0.1, adjust_lr_fn: match_rms_adamw, bits: 8}
