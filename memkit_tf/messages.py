"""What TensorFlow prints when memory runs out. Its allocator's dump and XLA's wording are read by the core."""

import re
from typing import Literal

from attrs import evolve

from memkit._shipped import is_library_file
from memkit.model import Allocator, Device, Failure, Process, Tensor, format_size
from memkit.plugins import Excerpt, Format

_FAILURE = Failure(framework="tensorflow")
_SYMPTOM = evolve(_FAILURE, certain=False, memory="device", device=Device(kind="gpu"))

_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
_DTYPE = r"(?P<dtype>b?float16|float(?:32|64)?|double|half|u?int(?:8|16|32|64)|bool|complex(?:64|128)|string)"
_PLACE = r"/(?:device:)?(CPU|GPU|DML|TPU|XPU|cpu|gpu):(\d{1,3})"
_NODE = re.compile(r"\[\[(?:\{\{node|node|Node:)\s?([\w./-]{1,400})([^\n]{0,2000})")
_OP = re.compile(r"\[Op:\s?(\w{1,200})\]|in order to run\s?(\w{1,200})")
_DEFINED_AT = re.compile(r"\(defined at\s?([^()]{1,500}?:\d{1,7})\)")
# How far after a message its node may stand.
_NEARBY = 1500
# In lines. The allocator's dump has one for every chunk.
_LONGEST_LOG = 5_000_000
# Windows and a desktop take up to a quarter of a small card.
_FREE_ON_AN_IDLE_CARD = 0.7
_RECEIVED = r"""
    (?:Arguments|Call arguments) received by (?:layer ["']?)?(?P<layer>\w{1,80})[^:]{0,80}:
    [^=]{0,40}=\W{0,3}tf\.Tensor\(shape=\({shape}\), dtype={dtype}
"""
_OPTIMIZER_OP = re.compile(r"/(?:Adam|RMSProp|Momentum|Adagrad)|training/[Aa]dam/(?!grad)|ResourceApply")
_INITIALIZER_OP = re.compile(r"Initializer|TruncatedNormal")
_WEIGHTS_FRAME = re.compile(r"add_weight|set_value|load_weights|initializers")
# A convolution's filter has its window first or last. Last, a wider one could as well be a feature map.
_WIDEST_FIRST, _WIDEST_LAST = 11, 3


def _on(failure: Failure, kind: str, index: str) -> Failure:
    if kind.upper() == "CPU":
        return evolve(failure, memory="host", device=None)
    kind = "gpu" if kind == "DML" else kind.lower()
    return evolve(failure, memory="device", device=Device(kind=kind, index=int(index)))


def _layers_input(received: Excerpt) -> str:
    """Keras adds to an error what the layer was called with."""
    shape = tuple(map(int, re.findall(r"\d+", received.fields["shape"])))
    return f"The layer {received.fields['layer']} was given {Tensor(shape, received.fields['dtype'])}."


def _is_a_weights_gradient(operation: str, shape: tuple[int, ...]) -> bool:
    """These ops also allocate tensors of their inputs' shapes, so the name alone does not tell."""
    if "BackpropFilter" in operation and len(shape) > 2:
        return shape[0] == shape[1] <= _WIDEST_FIRST or shape[-2] == shape[-1] <= _WIDEST_LAST
    return "_grad/MatMul_1" in operation and len(shape) == 2


def _stage(operation: str, shape: tuple[int, ...], frames: str) -> Literal["optimizer", "weights", "data"] | None:
    """Only the failed op's name counts: the text around it also names ops that were merely waiting for it."""
    if _OPTIMIZER_OP.search(operation) or "add_slot" in frames:
        return "optimizer"
    if _INITIALIZER_OP.search(operation) or _is_a_weights_gradient(operation, shape) or _WEIGHTS_FRAME.search(frames):
        return "weights"
    if ".predict(" in frames and "tree_map" in frames:  # what it copies there may be its inputs or its outputs
        return None
    return "data" if "_EagerConst" in operation or "from_tensor_slices" in frames else None


def _in_context(failure: Failure, excerpt: Excerpt) -> Failure:
    """Add the op, where it was defined, and what it was for."""
    nearby = excerpt.text[:_NEARBY]
    node, op = _NODE.search(nearby), _OP.search(nearby)
    operation = node[1] if node else (op[1] or op[2]) if op else None
    defined = _DEFINED_AT.search(nearby, node.start(), node.end() + 300) if node else None
    location = defined[1].replace("\n", "") if defined and not is_library_file(defined[1]) else None
    frames = excerpt.traceback[-_NEARBY:]
    shape = (failure.tensor.shape if failure.tensor else None) or ()
    stage = _stage(operation or "", shape, frames)
    if (
        len(shape) == 2
        and not node
        and "RandomUniform" in (operation or "")
        and "ropout" not in frames + excerpt.before[-300:]
    ):
        stage = stage or "weights"  # Keras's default initialiser
    failure = evolve(failure, operation=operation, location=location, stage=stage)
    failure = evolve(failure, notes=(*failure.notes, *map(_layers_input, excerpt.find_all(_RECEIVED)[:1])))
    # A graph, a tape and a layer all drop their intermediate results as the exception passes.
    unwinds = node or re.search(r"__inference|backprop\.py|when calling|keras", f"{operation}{excerpt.traceback}")
    failure = evolve(failure, eager=bool(op) and not unwinds)
    if failure.memory is None:
        # A _Recv node only waits for the failed one, on another device.
        own_node = node[2] if node and not re.match(r"\s?=\s?_(?:Host)?Recv", node[2]) else ""
        place = re.search(rf'[\s,\[]_device="[^"]{{0,80}}?{_PLACE}', own_node)
        place = place or re.search(rf"__wrapped__\S{{0,200}}?{_PLACE}", excerpt.before[-300:])
        return _on(failure, place[1], place[2]) if place else failure
    return failure


def _tensor(failure: Failure, excerpt: Excerpt) -> Failure:
    tensor = failure.tensor or Tensor()
    if dims := excerpt.fields.get("dims"):
        tensor = evolve(tensor, shape=tuple(map(int, re.findall(r"\d{1,20}", dims))))
    tensor = evolve(tensor, dtype=_DTYPES.get(tensor.dtype or "", tensor.dtype))
    failure = evolve(failure, tensor=None if tensor == Tensor() else tensor)
    if place := re.search(_PLACE, excerpt.fields.get("place", "")):
        failure = _on(failure, place[1], place[2])
    allocator = excerpt.fields.get("allocator", "")
    if "host" in allocator:
        failure = evolve(failure, memory="pinned", device=None)
    elif "cpu" in allocator:
        failure = evolve(failure, memory="host", device=None)
    return _in_context(failure, excerpt)


def _copy(failure: Failure, excerpt: Excerpt) -> Failure:
    """The error is about the copy's destination."""
    nearby = "".join(excerpt.text[:_NEARBY].split())
    eager = re.search(rf"from\S{{0,80}}?{_PLACE}to\S{{0,80}}?{_PLACE}", "".join(excerpt.before[-300:].split()) + nearby)
    key = re.search(rf"Key:\S{{0,80}}?{_PLACE};\w{{1,20}};\S{{0,80}}?{_PLACE}", nearby)
    receiver = re.search(rf'recv_device="[^"]{{0,80}}?{_PLACE}', nearby)
    failure = _in_context(failure, excerpt)
    if not (found := eager or key or receiver):
        return failure
    kind, index = found.groups()[-2:]
    if kind.upper() != "CPU":
        return _on(failure, kind, index)
    note = "The copy runs from the GPU to the CPU, so what is missing is its destination on the host."
    return evolve(failure, memory="pinned", device=None, stage=None, notes=(note,))


def _no_size(failure: Failure, excerpt: Excerpt) -> Failure | None:
    is_tensorflow = re.search(r"(?i)exhausted|function_node|Node:", excerpt.before[-400:]) or re.match(
        r"[^\[]{0,40}\[(?:Op:|\[)", excerpt.text
    )
    return _in_context(failure, excerpt) if is_tensorflow else None


def _unless_jaxs(failure: Failure, excerpt: Excerpt) -> Failure | None:
    """JAX passes on the same words of XLA's."""
    is_jaxs = re.search(r"\bjax(?:lib)?[./\\]|(?:Xla|Jax)RuntimeError", excerpt.before[-_NEARBY:])
    return None if is_jaxs and excerpt.text.startswith(("DNN", "using")) else _in_context(failure, excerpt)


def _at_start_up(failure: Failure, excerpt: Excerpt) -> Failure:
    """Old versions print each card's size and free memory when they start."""
    total, free = excerpt.size("total"), excerpt.size("free")
    if not total or free is None or re.search(r"[Ff]ree\s?[Mm]emory:", excerpt.before):
        return Failure()  # of several cards, any may be the one that fails
    fails_at_once = re.search(r"from\s?device:", excerpt.text) is not None
    if free > total * _FREE_ON_AN_IDLE_CARD and not fails_at_once:  # the figure is long out of date
        return evolve(failure, device=Device(kind="gpu", total_bytes=total))
    note = f"The free figure, {format_size(free)}, is from the start of the run."
    return evolve(failure, processes=(Process(bytes=total - free, own=False),), notes=(note,))


FORMATS = (
    Format(
        name="tensorflow-tensor",
        versions="TensorFlow 0.x to 2.22",
        sample="OOM when allocating tensor with shape[32,64,512,512] and type float on "
        "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc",
        keywords="OOM when",
        pattern=rf"""
            OOM when allocating (?:temporary )?tensor(?: (?:with|of) shape
            (?: \[{{shape}}\]|(?P<dims>(?: dim \{{ size: \d+ \}}){{1,30}}))?
            (?: and type {_DTYPE})?(?: on (?P<place>/[\w/:]{{0,80}}?(?:[CGTX]PU|DML|[cg]pu):\d{{1,3}}))?
            (?: by allocator (?P<allocator>\w{{0,30}}?(?:bfc|cpu(?:_allocator)?|Allocator|async_\d+)))?)?
        """,
        facts=_FAILURE,
        refine=_tensor,
    ),
    Format(
        name="tensorflow-no-size",
        versions="TensorFlow 2.5 and later",
        sample="ResourceExhaustedError: failed to allocate memory [Op:Mul]",
        keywords="to allocate memory",
        pattern=r"failed to allocate memory(?! for)",
        facts=_FAILURE,
        refine=_no_size,
    ),
    Format(
        name="tensorflow-copy",
        versions="TensorFlow 0.x to 2.22",
        sample="InternalError: Dst tensor is not initialized.",
        keywords=["Dst tensor", "to allocate output"],
        pattern=r"""
            (?:in order to run \w{1,200}: )?Dst tensor is not initialized
            |SameWorkerRecvDone unable to allocate output tensor
        """,
        facts=_SYMPTOM,
        refine=_copy,
    ),
    Format(
        name="tensorflow-usage-report",
        role="detail",
        versions="TensorFlow 1.5 and later, with report_tensor_allocations_upon_oom",
        sample="Current usage from device: /job:localhost/replica:0/task:0/device:GPU:0, allocator: GPU_0_bfc",
        keywords="usage from dev",
        pattern=r"Current usage from device: (?P<place>\S{1,80}), allocator: (?P<allocator>\w{0,30}?(?:bfc|cpu))",
        facts=_FAILURE,
        refine=_tensor,
    ),
    Format(
        name="tensorflow-allocator-hint",
        role="detail",
        versions="TensorFlow 2.5 and later",
        sample="the environment variable 'TF_GPU_ALLOCATOR=cuda_malloc_async' may improve the situation.",
        keywords="improve the sit",
        pattern=r"TF_GPU_ALLOCATOR=cuda_malloc_async' (?:will|may) improve the situation",
        facts=Failure(allocator=Allocator(supports=("malloc_async",))),
        reach=_LONGEST_LOG,
    ),
    Format(
        name="tensorflow-library-start",
        versions="TensorFlow 1.x to 2.22",
        sample="UnknownError: Failed to get convolution algorithm. This is probably because cuDNN failed to initialize",
        keywords=[
            "ion algorithm",
            "launch fail",
            "dnn implem",
            "allocate scratch",
            "algorithm work",
            "without BLAS",
            "initialization failed",
        ],
        pattern=r"""
            Failed to get convolution algorithm|Blas x?[A-Z]{4,6}(?:Batched)? launch failed
            |cuDNN launch failure|Fail to find the dnn implementation|Failed to allocate scratch buffer for device
            |DNN library initialization failed|using StreamExecutor without BLAS support
            |No algorithm worked!(?:[\s\S]{0,1500}?CUDNN_STATUS_ALLOC_FAILED)?
        """,
        facts=evolve(_SYMPTOM, outside_allocator=True),
        refine=_unless_jaxs,
    ),
    Format(
        name="tensorflow-start-up",
        role="context",
        versions="TensorFlow 0.x and 1.x",
        sample="totalMemory: 8.00GiB freeMemory: 400.00MiB",
        keywords=["freeMemory:", "Free memory:"],
        pattern=r"[Tt]otal [Mm]emory: {total} [Ff]ree [Mm]emory: {free}",
        facts=Failure(memory="device", device=Device(kind="gpu")),
        reach=_LONGEST_LOG,
        refine=_at_start_up,
    ),
    Format(
        name="tensorflow-large-host-allocation",
        role="warning",
        versions="TensorFlow 1.8 to 2.22",
        sample="Allocation of 4294967296 exceeds 10% of free system memory.",
        keywords="exceeds 10%",
        pattern=r"Allocation of {requested} exceeds 10% of",
        facts=evolve(_FAILURE, memory="host"),
    ),
    Format(
        name="tensorflow-signature",
        role="signature",
        sample="tensorflow.python.framework.errors_impl.ResourceExhaustedError",
        keywords=[
            "tensorflow",
            "ExhaustedError",
            "local_",
            "[Op:",
            "root error",
            "keras",
            "TensorFlow",
            "InternalError",
        ],
        pattern=r"""
            (?<!org_)(?<!org_tensorflow/)tensorflow(?:_core)?[./\\](?:python|core|tsl|stream_executor|compiler/xla/s)
            |ResourceExhaustedError|external/local_(?:xla|tsl)|\[Op:\w|TensorFlow device|InternalError: CUDA runtime
        """,
        facts=_FAILURE,
    ),
)
