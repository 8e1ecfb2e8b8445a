"""Training steps at a given batch size, for the batch search."""

from workload import load


def counted(trial, outcomes):
    """The trial, noting whether each call succeeded."""

    def run(size):
        outcomes.append(False)
        trial(size)
        outcomes[-1] = True

    return run


def torch_network(name):
    """A model and the shape of one example."""
    nn = load("torch").nn
    if name == "mlp":
        return nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(2048, 2048), nn.GELU()))), [2048]
    if name == "conv":
        pairs = [(3, 64), (64, 64), (64, 128), (128, 128)]
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairs]
        return nn.Sequential(*(part for block in blocks for part in block)), [3, 64, 64]
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 6), [128, 512]


def _torch(name):
    torch = load("torch")
    model, shape = torch_network(name)
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def trial(size):
        optimizer.zero_grad()
        model(torch.empty(size, *shape, device="cuda")).mean().backward()
        optimizer.step()

    return trial


def _keras(name):
    tf, keras = load("tensorflow"), load("keras")
    layers = keras.layers
    if name == "mlp":
        shape, body = [512], [layers.Dense(2048, "gelu") for _ in range(5)]
    else:
        convolutions = [layers.Conv2D(filters, 3, padding="same", activation="relu") for filters in (64, 64, 128)]
        shape, body = [64, 64, 3], [*convolutions, layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(shape), *body, layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=True)

    def trial(size):
        model.train_on_batch(tf.ones([size, *shape]), tf.ones([size, 1]))

    return trial


TRIALS = {
    "torch": {name: lambda name=name: _torch(name) for name in ("mlp", "conv", "transformer")},
    "tensorflow": {name: lambda name=name: _keras(name) for name in ("mlp", "conv")},
}
