compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 1  # one for each GPU
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  zero3_save_16bit_model: true
  dsquant:
    optimizer:
      bits: 8
