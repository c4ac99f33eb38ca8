# One device: a GPU if there is one, and otherwise the CPU.
# On a CPU, add --num_cpu_threads_per_process with the number of cores, or accelerate uses one.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
