import torch
from torch import nn

layer = nn.TransformerEncoderLayer(d_model=1024, nhead=16, dim_feedforward=4096, batch_first=True)
model = nn.TransformerEncoder(layer, num_layers=12).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1_000_000):
    batch = torch.randn(40, 512, 1024, device="cuda")
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model.state_dict(), "model.pt")
