import torch

import memkit

memkit.limit(fraction=0.5)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 4096)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
rows = 2048 if device == "cuda" else 512
outputs = []

with memkit.watch("report.html") as watch:
    for _ in range(60):
        output = model(torch.randn(rows, 256, device=device))
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach())  # the leak

print(watch.report())
