"""Each rule, on figures that single it out."""

import pytest
from messages import BFC, prefixed, tensorflow_oom, torch_oom, traceback
from rig import GIB

import memkit

OWN = "Including non-PyTorch memory, this process has {} memory in use. "
OTHER = "Process 77 has {} memory in use. "
FRAGMENTED = torch_oom(live="4.00 GiB", cached="3.00 GiB")
OLD = "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 8.00 GiB total capacity; {})"


@pytest.mark.parametrize(
    ("text", "cause", "confidence"),
    [
        (torch_oom(), "working_set", "measured"),
        (torch_oom(request="2.00 MiB", free="1.00 MiB", live="7.50 GiB"), "working_set", "measured"),
        (torch_oom(live="12.00 GiB", cached="3.00 GiB", free="0 bytes"), "working_set", "measured"),
        (torch_oom(middle=OTHER.format("7.30 GiB")), "working_set", "measured"),
        (torch_oom(middle=OWN.format("17179869184.00 GiB") + "8.00 GiB allowed; "), "working_set", "measured"),
        (torch_oom(request="9.00 GiB"), "oversized_request", "measured"),
        (tensorflow_oom("500000,500000"), "oversized_request", "presumed"),
        (torch_oom(live="3.00 GiB", free="4.60 GiB", middle="4.00 GiB allowed; "), "limit", "measured"),
        (
            torch_oom(live="1.00 GiB", middle=OTHER.format("6.00 GiB") + OWN.format("1.30 GiB")),
            "other_process",
            "measured",
        ),
        (torch_oom(live="1.00 GiB"), "other_process", "presumed"),
        (torch_oom(live="1.00 GiB", middle=OWN.format("7.30 GiB")), "other_framework", "presumed"),
        (FRAGMENTED, "fragmentation", "measured"),
        (torch_oom(live="1.00 GiB", free="6.00 GiB"), "unknown", "presumed"),
        (tensorflow_oom(), "working_set", "presumed"),
        ("RuntimeError: CUDA error: out of memory", "outside_allocator", "measured"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "outside_allocator", "presumed"),
        ("in pin_memory\nRuntimeError: CUDA error: out of memory", "host_memory", "measured"),
        ("RuntimeError: CUDA driver error: out of memory", "outside_allocator", "measured"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "outside_allocator", "measured"),
        ("MemoryError: std::bad_alloc: out_of_memory: CUDA error at: pool.hpp:70", "outside_allocator", "measured"),
        ("Free memory on device (5.00/80.00 GiB) on startup is less than desired", "other_process", "measured"),
        ("InternalError: cudaSetDevice() on GPU:1 failed. Status: out of memory", "outside_allocator", "measured"),
        ("cublas runtime error : resource allocation failed at THCGeneral.cpp:1", "outside_allocator", "measured"),
        ("Used 20.00G of 15.75G hbm. Exceeded hbm capacity by 4.25G.", "working_set", "presumed"),
        ("pyarrow.lib.ArrowMemoryError: malloc of size 1073741824 failed", "host_memory", "measured"),
        ("Killed process 12 (python) total-vm:9000kB, anon-rss:8000kB", "host_memory", "measured"),
        (" 50%|#####     | 1/2 [00:09<00:09]Killed", "host_memory", "presumed"),
        ("  exitcode  : -9 (pid: 12)", "host_memory", "presumed"),
        ("12.batch batch OUT_OF_ME+ 0:125", "host_memory", "measured"),
        ("MemoryError: std::bad_alloc: RMM failure at:a.hpp:9: Maximum pool size exceeded", "working_set", "presumed"),
        ("step 9\nKilled\n", "host_memory", "presumed"),
        ("unable to write to file </torch_1_2>: No space left on device (28)", "shared_memory", "measured"),
    ],
)
def test_the_figures_decide(text, cause, confidence):
    diagnosis = memkit.diagnose(text)
    assert (diagnosis.cause, diagnosis.confidence) == (cause, confidence)
    assert diagnosis.remedies


@pytest.mark.parametrize(
    "text",
    [
        "ResourceExhaustedError: /tmp/ckpt; No space left on device\nHint: list of allocated tensors when OOM happens",
        "StatusCode.RESOURCE_EXHAUSTED: Received message larger than max",
        "CUDA error: device-side assert triggered\nCUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "Loaded runtime CuDNN library: 7.1 but source was compiled with: 7.6\nFailed to get convolution algorithm.",
        "If you run into CUDA out of memory, lower --tile.",
        "Tip: set --tile to avoid CUDA out of memory.",
        "    except MemoryError:\n        pass\n    except torch.cuda.OutOfMemoryError:\n        raise MemoryError()",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        '"OOMKilled": false',
        "[INFO] Killed the idle worker",
        "*** JOB 1 CANCELLED DUE TO TIME LIMIT ***\nrun.sh: line 3: 12 Killed python train.py",
        "MemoryError: Cannot allocate write+execute memory for ffi.callback().",
        "Could not load dynamic library 'libcudnn.so.7'\nFailed to get convolution algorithm.",
        "Could not load dynamic library 'cudnn64_7.dll'\nFailed to get convolution algorithm.",
        "DataLoader worker (pid 3) is killed by signal: Segmentation fault.",
        "EigenAllocator for GPU ran out of memory when allocating 0.",
        "",
    ],
)
def test_lookalikes_are_refused(text):
    assert memkit.diagnose(text) is None


def test_each_era_counts_its_pool_in_its_own_way():
    texts = [
        OLD.format("5.00 GiB already allocated; 0 bytes free; 2.00 GiB cached"),
        OLD.format("5.00 GiB already allocated; 0 bytes free; 7.00 GiB reserved in total by PyTorch"),
        torch_oom(live="5.00 GiB", cached="2.00 GiB"),
    ]
    assert [memkit.diagnose(text).failure.allocator.reserved_bytes for text in texts] == [7 * GIB] * 3


def test_sizes_are_read_as_their_writers_meant_them():
    kernel = "python invoked oom-killer\nmemory: usage 8388608kB, limit 8388608kB, failcnt 1\n"
    assert "its limit of 8.00 GiB" in memkit.diagnose(kernel).summary
    assert memkit.diagnose("Torch: not enough memory: you tried to allocate 0GB.").failure.requested_bytes is None


@pytest.mark.parametrize(
    ("text", "figure", "option"),
    [
        (
            "Free memory on device (21.0/24.0 GiB) on startup is less than desired GPU memory utilization "
            "(0.95, 22.8 GiB).",
            "1.80 GiB is missing",
            "Lower vLLM's gpu_memory_utilization",
        ),
        (
            "(16.00 GiB KV cache is needed, which is larger than the available KV cache memory (5.30 GiB).",
            "5.30 GiB",
            "max_model_len",
        ),
        ("CUDA out of memory occurred when warming up sampler with 8 dummy requests.", "GPU", "max_num_seqs"),
    ],
)
def test_vllm_is_advised_in_its_own_options(text, figure, option):
    diagnosis = memkit.diagnose(text)
    assert (figure in str(diagnosis), option in diagnosis.remedies[0].text) == (True, True)


def in_a_web_page(text):
    return f"深度学习显存不足怎么办？\n今天训练模型时报错如下：{text}\n解决办法：减小批量。版权声明，转载请注明出处。"


def test_a_shape_without_a_type_gets_a_size_only_as_an_assumption():
    diagnosis = memkit.diagnose(in_a_web_page("OOM when allocating tensor with shape[10,256,400,528]"))
    assert diagnosis.failure.requested_bytes is None
    assert "2.01 GiB if it is float32" in str(diagnosis)
    assert "below 10" in diagnosis.remedies[0].text


def test_a_failed_copy_to_the_cpu_is_about_pinned_memory():
    node = '[[Node: w/_1 = _Recv[recv_device="/job:localhost/device:CPU:0", send_device="/job:localhost/device:GPU:0"]]'
    diagnosis = memkit.diagnose(in_a_web_page(f"InternalError: Dst tensor is not initialized.\n{node}"))
    assert (diagnosis.cause, diagnosis.failure.memory, diagnosis.failure.certain) == ("host_memory", "pinned", False)
    assert "a larger card does not help" in str(diagnosis)
    assert "TF_GPU_HOST_MEM_LIMIT_IN_MB" in diagnosis.remedies[0].code


def test_a_failure_printed_many_times_is_one_with_all_its_facts():
    error = tensorflow_oom("4,128,256,256", "net/conv")
    defined = tensorflow_oom("4,128,256,256") + r"\n [[node net/conv (defined at \research\nets\model.py:175) ]]"[2:]
    log = f"{BFC}{'*' * 60}____{'*' * 30}__xxxx\n{error}\n{traceback(error)}\n{defined}\n{defined}"
    (diagnosis,) = memkit.scan(in_a_web_page(log))
    failure = diagnosis.failure
    assert (failure.requested_bytes, failure.allocator.name, failure.operation) == (128 << 20, "GPU_0_bfc", "net/conv")
    assert failure.location == r"\research\nets\model.py:175"
    assert "90% of the pool in use, 4% padding and 6% free, in 2 runs" in " ".join(diagnosis.evidence)


def test_a_long_dump_joins_its_first_line_to_its_last():
    dump = [
        "Allocator (GPU_1_bfc) ran out of memory trying to allocate 1.00GiB (rounded to 1073741824)requested by op Mul",
        *["InUse at 7f00 of size 256 next 1"] * 30_000,
        "Sum Total of in-use chunks: 5.00GiB",
        f"Total bytes in pool: {7 * GIB} memory_limit_: {7 * GIB} available bytes: 0",
    ]
    log = prefixed(BFC, "\n".join(dump)) + "ResourceExhaustedError: failed to allocate memory [Op:Mul]"
    (diagnosis,) = memkit.scan(log)
    assert (diagnosis.cause, diagnosis.failure.requested_bytes, diagnosis.failure.device.index) == (
        "fragmentation",
        GIB,
        1,
    )


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory",
        "CUDA error: out of memory\n  current device: 0, in function alloc at ggml-cuda.cu:353",
        "mxnet.base.MXNetError: cudaMalloc failed: out of memory",
        "numba.cuda.cudadrv.driver.CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_a_program_without_a_pool_did_not_fail_outside_one(text):
    diagnosis = memkit.diagnose(text)
    assert (diagnosis.cause, diagnosis.confidence) == ("working_set", "presumed")
    assert "memkit.limit" not in str(diagnosis)


def test_a_library_that_fails_to_start_on_an_empty_card_is_not_out_of_memory():
    log = (
        "Could not create cudnn handle: CUDNN_STATUS_NOT_INITIALIZED\nMemory usage: {} bytes free, 8589934592 bytes "
        "total.\nFailedPreconditionError: DNN library initialization failed."
    )
    assert memkit.diagnose(log.format(8_000_000_000)) is None
    assert memkit.diagnose(log.format(20_000_000)).cause == "outside_allocator"


def test_the_figures_that_are_stated_are_shown_and_make_sense():
    assert "2.00 GiB with 1.00 GiB free" in str(memkit.diagnose("AcmeError: out of memory: need 2 GiB, 1 GiB free"))
    short = "Free memory on device (19.77/22.05 GiB) on startup is less than desired utilization (0.9, 19.84 GiB)"
    assert "it needs 19.8 GiB, 71.7 MiB more than it can have" in memkit.diagnose(short).summary


@pytest.mark.parametrize(("free", "cause"), [("300.00MiB", "other_process"), ("6.60GiB", "working_set")])
def test_the_free_memory_at_start_up_shows_a_card_that_was_taken(free, cause):
    diagnosis = memkit.diagnose(f"totalMemory: 8.00GiB freeMemory: {free}\n{tensorflow_oom()}")
    assert (diagnosis.cause, diagnosis.failure.device.total_bytes) == (cause, 8 * GIB)


def test_what_a_keras_layer_was_given_is_told():
    received = "Arguments received by Conv2D.call():\n  • inputs=tf.Tensor(shape=(32, 512, 512, 3), dtype=float32)"
    diagnosis = memkit.diagnose(f"ResourceExhaustedError: failed to allocate memory [Op:Relu]\n\n{received}")
    assert "The layer Conv2D was given float32[32, 512, 512, 3]." in diagnosis.evidence
