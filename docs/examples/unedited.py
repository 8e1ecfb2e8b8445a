import torch

model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
batch = torch.randn(20_000, 4096, device="cuda")
model(batch).sum().backward()
