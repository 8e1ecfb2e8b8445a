import torch


def teach(model, data, *, rows=32, accumulate=1):
    optimizer = torch.optim.Adam(model.parameters())
    for step, batch in enumerate(data.split(rows), 1):
        (model(batch.cuda()).mean() / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
