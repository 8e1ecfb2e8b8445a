import torch

import memkit

layer = torch.nn.Linear(4096, 4096, device="cuda")
layer(torch.ones(60_000, 4096, device="cuda"))  # an earlier, larger peak does not matter

with memkit.measure() as measured:
    output = layer(torch.ones(8192, 4096, device="cuda"))

print(measured)
