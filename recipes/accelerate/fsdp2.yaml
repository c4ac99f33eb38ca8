# Policy, reference, critic and optimizer state are sharded. llmrl wraps the layers itself, and the run's
# `precision` decides the arithmetic, so accelerate's other FSDP settings are not read.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
