# Launch once on each machine, with its own --machine_rank and the first machine's --main_process_ip.
# num_processes counts all machines, and output_dir must be a folder that they share.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
