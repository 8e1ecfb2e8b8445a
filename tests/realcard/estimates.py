"""Workloads whose peaks on the card are set beside what ``memkit estimate`` gives. Each fits in 8 GiB."""

import json
import sys
import textwrap

from realcard.checks import Check
from rig import MEMKIT, MIB

FIGURES = ("allocated_bytes", "reserved_bytes", "needed_bytes")
HEADING = f"{'MiB: real / estimated':<28}" + "".join(f"{name.removesuffix('_bytes'):>26}" for name in FIGURES)

TRAINING = """
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=dtype == torch.float16)
        for _ in range(6):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                output = model(batch)
                loss = (output[0] if isinstance(output, tuple) else output).float().square().mean()
            del output
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""
INFERENCE = """
        with torch.autocast("cuda", dtype), torch.no_grad():
            for _ in range(3):
                model.eval()(batch)
"""
CONV_NET = """
        widths = [(3, 64), (64, 128), (128, 256)]
        block = lambda a, b: nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        model, shape = nn.Sequential(*[block(a, b) for a, b in widths]), [61, 3, 128, 128]
"""
TRANSFORMER = """
        layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
        model, shape = nn.TransformerEncoder(layer, 6), [13, 500, 512]
"""
LSTM = """
        model, shape = nn.LSTM(512, 1024, 2), [100, 256, 512]
"""
EXPERTS = """
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.router = nn.Linear(512, 8)
                self.experts = nn.ModuleList(
                    nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)) for _ in range(8)
                )
            def forward(self, tokens):
                (weights, chosen), result = self.router(tokens).softmax(-1).topk(2), torch.zeros_like(tokens)
                for number, expert in enumerate(self.experts):
                    rows, places = torch.where(chosen == number)
                    result = result.index_add(0, rows, expert(tokens[rows]) * weights[rows, places, None])
                return result
        model, shape = nn.Sequential(Experts(), Experts()), [8192, 512]
"""


def program(model, dtype, loop=TRAINING):
    start = "import torch\nfrom torch import nn\n"
    on_card = f"model, batch, dtype = model.cuda(), torch.randn(shape, device='cuda'), {dtype}\n"
    return start + textwrap.dedent(model) + on_card + textwrap.dedent(loop)


WORKLOADS = {
    "conv_net": program(CONV_NET, None),
    "conv_net_in_float16": program(CONV_NET, "torch.float16"),
    "transformer": program(TRANSFORMER, None),
    "transformer_in_bfloat16": program(TRANSFORMER, "torch.bfloat16"),
    "transformer_inference": program(TRANSFORMER, "torch.float16", INFERENCE),
    "lstm": program(LSTM, None),
    "mixture_of_experts": program(EXPERTS, None),
}


def as_check(name):
    peaks = "allocated_bytes=torch.cuda.max_memory_allocated(), reserved_bytes=torch.cuda.max_memory_reserved()"
    # PyTorch can abort if Python shuts down straight after a backward pass.
    return Check(name, f"{WORKLOADS[name]}tell({peaks}, needed_bytes=taken())\nos._exit(0)")


def estimate(name, machine, gpu):
    """With no ``gpu``, it is for the machine's own card."""
    options = ["--gpu", gpu] if gpu else []
    command = [*MEMKIT, "estimate", "--json", *options, "--", sys.executable, machine.write(WORKLOADS[name])]
    result = machine.command(*command, status=None)
    if result.status:
        return {"holds": False, "error": (result.stderr + result.stdout)[-3000:]}
    return {key: value for key, value in json.loads(result.stdout).items() if key in (*FIGURES, "verdict", "notes")}


def side_by_side(name, sides):
    def cell(figure):
        real, estimated = (sides.get(side, {}).get(figure) for side in ("real", "estimated"))
        sizes = " / ".join(f"{size // MIB:,}" if size else "-" for size in (real, estimated))
        return f"{sizes} {estimated / real - 1:+7.1%}" if real and estimated else sizes

    failed = [side for side, told in sides.items() if told.get("holds") is False]
    row = f"{name:<28}" + "".join(f"{cell(figure):>26}" for figure in FIGURES)
    return f"{row}  FAILED: {', '.join(failed)}" if failed else row
