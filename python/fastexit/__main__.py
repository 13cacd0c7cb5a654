"""`python -m fastexit` says what was built, and whether it suits this machine's GPUs."""

import torch

from fastexit import build_info
from fastexit.ops.launch import cuda_kernels_run_on

if __name__ == "__main__":
    print(build_info())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for index in range(torch.cuda.device_count()):
        route = "the kernels" if cuda_kernels_run_on(index) else "the reference"
        print(f"cuda:{index}, {torch.cuda.get_device_name(index)}: uses {route}")
