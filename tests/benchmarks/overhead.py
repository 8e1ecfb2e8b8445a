"""What each tool adds to a training step of 50 ms.

Timing two 50 ms steps against each other measures mostly noise. So the same model runs on a batch so small that a step
takes almost no time, with and without the tool in turn, and the difference is set against 50 ms.
"""

from benchmarks.timing import judged, machine

STEP = 0.050
COMMON = """
        import statistics, time
        def added(plain, tooled):
            def once(function):
                start = time.perf_counter()
                function()
                return time.perf_counter() - start
            pairs = [(once(plain), once(tooled)) for _ in range(320)][20:]
            return statistics.median(second - first for first, second in pairs)
"""
MODELS = {
    "torch": """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(20))).to(device)
        batch = {"x": torch.ones(8, 16, device=device), "y": torch.ones(8, 16, device=device)}
        loss_function = lambda piece: (model(piece["x"]) - piece["y"]).square().mean()
        plain = lambda: (model.zero_grad(), loss_function(batch).backward())
        step = memkit.accumulate(model, loss_function)
        tooled = lambda: (model.zero_grad(), step(batch))
    """,
    "tensorflow": """
        tf = load("tensorflow")
        import keras
        model = keras.Sequential([keras.Input([16]), *(keras.layers.Dense(16) for _ in range(20))])
        batch = {"x": tf.ones([8, 16]), "y": tf.ones([8, 16])}
        loss_function = tf.function(lambda piece: tf.reduce_mean(tf.square(model(piece["x"]) - piece["y"])))
        def plain():
            with tf.GradientTape() as tape:
                loss = loss_function(batch)
            return tape.gradient(loss, model.trainable_variables)
        step = memkit.accumulate(model, loss_function)
        tooled = lambda: step(batch)
    """,
}
RECOVERY = """
        infer = memkit.chunked(loss_function)
        tell(accumulate=added(plain, tooled), chunked=added(lambda: loss_function(batch), lambda: infer(batch)))
"""
# The sampling thread's work counts too, so this one takes the whole process's CPU time over 50 ms waits.
WATCH = """
        plain()
        def busy(mark):
            start = time.process_time()
            for _ in range(200):
                time.sleep(0.05)
                mark()
            return (time.process_time() - start) / 200
        idle = busy(lambda: None)
        with memkit.watch() as watch:
            tell(watch=busy(watch.step) - idle)
"""
# Counting calls is exact where a clock is not.
LIMIT = """
        plain()
        calls = []
        sys.setprofile(
            lambda frame, event, _: (
                calls.append(1) if event == "call" and "/memkit" in frame.f_code.co_filename else None
            )
        )
        plain()
        sys.setprofile(None)
        tell(calls=len(calls))
"""


def measure():
    for framework, model in MODELS.items():
        with machine() as cpu:
            costs = cpu.run(COMMON + model + RECOVERY)
        with machine(8192) as gpu:
            watched = gpu.run("        memkit.limit(0.5)" + COMMON + model + WATCH + LIMIT)
        for tool, cost in {**costs, "watch": watched["watch"]}.items():
            yield judged(f"{framework}: {tool} on a 50 ms step", 100 * cost / STEP, at_most=2, unit="%")
        yield judged(f"{framework}: calls into memkit during a step under limit", watched["calls"], at_most=0)
