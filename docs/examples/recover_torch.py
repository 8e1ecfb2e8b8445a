import torch

import memkit

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(16, 4).to(device)
optimizer = torch.optim.AdamW(model.parameters())


def make_batch(rows):
    return torch.randn(rows, 16, device=device), torch.randint(4, [rows], device=device)


def loss_function(piece):
    inputs, targets = piece
    return torch.nn.functional.cross_entropy(model(inputs), targets)


def trial(rows):
    optimizer.zero_grad()
    loss_function(make_batch(rows)).backward()
    optimizer.step()


batch = make_batch(memkit.find_batch_size(trial, maximum=4096))

step = memkit.accumulate(model, loss_function)
optimizer.zero_grad()
loss, gradients = step(batch)
optimizer.step()

with torch.no_grad():
    print(memkit.chunked(model)(batch[0]).shape)
