# A copy of the weights on each device. Set the count with --num_processes. Without GPUs, ranks are CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
