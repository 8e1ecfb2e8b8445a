import torch

import memkit

print(memkit.limit(fraction=0.8, shares={"tensorflow": 0}))

try:
    tensors = [torch.empty(250_000_000, device="cuda") for _ in range(7)]
except torch.OutOfMemoryError as error:
    print(memkit.diagnose(error).summary)
