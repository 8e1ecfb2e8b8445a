import torch

import memkit

memkit.limit(max_memory="1GiB")
model = torch.nn.Sequential(torch.nn.Linear(64, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 10)).cuda()

with torch.no_grad():
    scores = memkit.chunked(model)(torch.randn(40_000, 64, device="cuda"))
print(scores.shape)
