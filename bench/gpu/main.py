"""The benchmarks of `make gpu-check`. docs/reference/benchmarks.md gives the method."""

import torch

from bench.common.figures import markdown_table
from bench.gpu import copies, model, pipeline, rerope, sparse

if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for section in (copies, model, pipeline, sparse, rerope):
        print(markdown_table(section.measure()), flush=True)
