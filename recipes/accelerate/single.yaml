# One device: a GPU if there is one, and otherwise the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
