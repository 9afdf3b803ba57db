"""The benchmarks of `make gpu-check`. docs/benchmarks.md gives the method."""

import torch

from bench import device_copy, device_model, device_pipeline, device_rerope, device_sparse
from bench.figures import markdown_table

if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for section in (device_copy, device_model, device_pipeline, device_sparse, device_rerope):
        print(markdown_table(section.measure()), flush=True)
