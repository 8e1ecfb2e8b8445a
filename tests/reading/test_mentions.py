"""Words for a failure are not a failure."""

import pytest
from messages import STEPS, prefixed, torch_oom, traceback

import memkit

MENTIONS = [
    'Traceback (most recent call last):\n  File "a.py", line 3, in retry_on_MemoryError\nKeyError: 3',
    "KeyError: 'OOMKilled'",
    "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
    "ImportError: cannot import name 'OutOfMemoryError' from 'torch'",
    "ValueError: invalid literal for int() with base 10: 'OOMKilled'",
    'File "a.py", line 9, in step\n    if "CUDA error: out of memory" in str(e):\nNameError: name \'e\' is not defined',
    '---> 12     if "out of memory" in str(error) or "CUBLAS_STATUS_ALLOC_FAILED" in str(error):',
    "} catch (const std::bad_alloc& e) {",
    "throw std::bad_alloc();",
    "if (status == cudaErrorMemoryAllocation) return retry();",
    "case CUDA_ERROR_OUT_OF_MEMORY:",
    'raise RuntimeError("CUDA out of memory. Try a smaller batch.")',
    'logger.error("Failed to allocate memory for the cache")',
    'PATTERNS = ["CUDA error: out of memory", "OOMKilled"]',
    'statements = [\n    "CUDA out of memory.",\n    "DefaultCPUAllocator: can\'t allocate memory",\n]',
    "dmesg | grep 'Out of memory: Killed process'",
    "def recover_from_MemoryError():",
    "Raises:\n    MemoryError: If the array is too large.",
    'kube_pod_container_status_terminated_reason{pod="a",reason="OOMKilled"} 0',
    'expr: last_terminated_reason{reason="OOMKilled"} == 1',
    "OOMKilled: false",
    "oom_kill 0",
    "If the pod is OOMKilled, raise its limit.",
    "If you see RuntimeError: CUDA error: out of memory, lower the batch size.",
    "Large images may cause the GPU to\nrun out of memory.",
    "OOMKilled means that the kernel ended the container.",
    "Why do I get CUDA out of memory?",
    "WARNING: this setting can lead to out of memory errors.",
    "The job finished and was not OOMKilled.",
    "memkit: the command was killed by SIGKILL, but probably not for being out of memory: the kernel counted none.",
    "The worker crashed, and not due to running out of memory.",
    "tests/test_retry.py::test_OOMKilled_pods_restart PASSED [ 50%]",
    f"tests/test_read.py::test_reads[{torch_oom()[:70]}] PASSED",
    "test_raises_MemoryError (tests.Arrays) ... ok",
    "[       OK ] Allocator.ThrowsBadAllocWhenOutOfMemory (3 ms)",
    "✓ reports CUDA error: out of memory (12 ms)",
    "Failed: DID NOT RAISE <class 'MemoryError'>",
    "Error: cannot open /logs/OOMKilled/today.txt",
    "* Fixed: CUDA out of memory with a batch of 2",
    "A run counts as lost whose log contains `torch.OutOfMemoryError` or `CUDA out of memory`.",
    "When a trial fails with OOM, it is queued again.",
    "except MemoryError:\n    # ran out of memory anyway",
    "It shuffles data sets that do\nnot fit into memory (if their indices do).",
    'NAMES = [\n    ("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"),\n]',
    "# with 4 GiB available, we cannot allocate only 2 GiB",
    "0 allows any allocation (may cause failure if out of memory).",
    "Starting with --oom-kill-disable",
    "java -XX:OnOutOfMemoryError=restart.sh -jar serve.jar",
    'retry_on: ["CUDA out of memory", "OOMKilled"]',
    "error_pattern = CUDA error: out of memory",
    "fatal:\n  - CUDA out of memory\n  - std::bad_alloc",
    "summary: {{ $labels.pod }} was OOMKilled",
    'msgid "Out of memory"',
    ":raises MemoryError: on a large input",
    "## CUDA out of memory",
    "FAQ entry: out of memory",
    "kind,count\nOutOfMemoryError,0",
    '  41  git commit -m "stop the RuntimeError: CUDA out of memory"',
    '+        "Not enough memory for the cache."',
    "Alert when a worker is killed for exceeding its memory limit",
    "Could not render. Not enough GPU memory? The driver is too old.",
]


@pytest.mark.parametrize("text", MENTIONS)
def test_a_mention_is_no_failure_and_hides_none(text):
    assert memkit.diagnose(text) is None
    assert memkit.diagnose(prefixed("2026-03-01T12:00:00Z ", text)) is None
    (diagnosis,) = memkit.scan(f"{text}\n{STEPS}{traceback(torch_oom())}")
    assert (diagnosis.failure.location, diagnosis.origin.mentions) == ("train.py:41", 1)


@pytest.mark.parametrize(
    "text",
    [
        "Trial 3 failed because of the following error: RuntimeError('CUDA error: out of memory').",
        "RuntimeError('CUDA error: out of memory')",
        "return linear(x) RuntimeError: CUDA error: out of memory",
        '    "RuntimeError: CUDA error: out of memory"',
        '  "reason": "OOMKilled",',
        'terminated_reason{reason="OOMKilled"} 1',
        'details = "CUDA error: out of memory"',
        "Loading the model, which may take a while\nCUDA error: out of memory",
        "cudaMalloc(&buffer, size) failed: out of memory (error 2)",
        f"If I train, I get: {torch_oom()}",
        "## RuntimeError: CUDA out of memory",
        "- CUDA error: out of memory",
        "Retrying: CUDA error: out of memory",
        'The window says "not enough memory" each time.',
        "# Native allocation (mmap) failed to map 1073741824 bytes",
        "E_OUTOFMEMORY",
        "Exception type: torch.OutOfMemoryError",
        "AcmeSampler Allocation on device",
        "KeyError: 3\n\nDuring handling of the above exception, another exception occurred:\n\nMemoryError",
    ],
)
def test_a_failure_that_looks_a_little_like_a_mention_is_read(text):
    assert memkit.diagnose(text) is not None


def test_a_traceback_that_breaks_off_at_its_raise_is_read():
    cut_off = 'File "engine.py", line 9, in start\n    raise RuntimeError("CUDA error: out of memory"\n'
    assert memkit.diagnose(cut_off).failure.memory == "device"
    assert memkit.diagnose(f"{cut_off}NameError: name 'hint' is not defined") is None


def test_an_exception_is_judged_by_its_type_and_message():
    class Missing(KeyError):
        pass

    def retry_on_MemoryError():
        if "CUDA error: out of memory" in {}["key"]:
            pass

    with pytest.raises(KeyError) as raised:
        retry_on_MemoryError()
    errors = [raised.value, KeyError("OOMKilled"), Missing("OOMKilled"), AttributeError("out of memory")]
    assert [(memkit.is_oom(error), memkit.diagnose(error)) for error in errors] == [(False, None)] * 4
