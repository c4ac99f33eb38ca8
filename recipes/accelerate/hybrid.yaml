# As multi_node.yaml, but each group of eight ranks holds its own sharded copy of the model. Weights are gathered
# within a group only, and gradients cross between groups once for each update.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
parallelism_config:
  parallelism_config_dp_shard_size: 8
