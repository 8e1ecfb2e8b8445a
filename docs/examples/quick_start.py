import memkit

memkit.limit(fraction=0.5)


def train():
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    targets = torch.empty(10_000_000, device=device)
    predictions = torch.empty(10_000_000, 1, device=device)
    return (predictions - targets).square().mean()  # broadcasts to N by N


try:
    train()
except Exception as exc:
    if not (diagnosis := memkit.diagnose(exc)):
        raise
    print(diagnosis)
