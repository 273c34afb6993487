"""What FSDP1, FSDP2 and DTensor ask of optimizer state. Nothing here needs to be switched on.

dtensors: a DTensor's local shard, and back (FSDP2 and tensor parallelism).
shard_layout: how the blocks of quantized state fall on those shards.
flat_parameters: recognising FSDP1's parameters, and their size before sharding.
"""
