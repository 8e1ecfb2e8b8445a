"""ComfyUI, from its log. Its users start a program, so the remedies are flags and nodes."""

from collections.abc import Iterator

from memkit.model import Remedy
from memkit.plugins import Advice, Case, Workload

_COMFY = r"[/\\]comfy[/\\]\w|(?i:comfyui)[/\\]execution\.py|!!! Exception during processing"
_DECODING = r"comfy/sd\.py:(?:de|en)code|when regular VAE"
# Integrated graphics report the small part of RAM that is set aside for them.
_INTEGRATED = 1 << 30


class ComfyUiBackend:
    name = "comfyui"
    module = None
    contract = 1

    def recognise(self, case: Case) -> Workload | None:
        return Workload(phase="generate", is_application=True) if case.trace.mentions(_COMFY) else None

    def advise(self, case: Case) -> Advice:
        total = case.failure.device.total_bytes if case.failure.device else None
        evidence = "A device this small is presumably an integrated GPU; --cuda-device N chooses another."
        is_integrated = total is not None and total <= _INTEGRATED
        return Advice(tuple(_remedies(case)), (evidence,) if is_integrated else (), ruled_out=("fused_attention",))


def _remedies(case: Case) -> Iterator[Remedy]:
    if case.failure.memory != "device" or case.cause in ("other_process", "fragmentation"):
        return
    if case.trace.mentions(_DECODING):
        text = "Decode on the CPU, or use the VAE Decode (Tiled) node with a smaller tile."
        if case.trace.mentions("retrying with tiled VAE"):
            text = "Decoding failed in tiles too, so decode on the CPU."
        yield Remedy("decode_on_host", text, "python main.py --cpu-vae")
    elif case.trace.mentions(r"lowvram mode|LOW_VRAM"):
        yield Remedy("keep_less_loaded", "Keep even less of each model on the card.", "python main.py --novram")
    else:
        text = "Leave more of the card free for the work itself (in GB), so that ComfyUI unloads more of the models."
        yield Remedy("keep_less_loaded", text, "python main.py --reserve-vram 2")
    yield Remedy("smaller_batch", "Lower the resolution, the number of frames or the latent's batch_size.")
    yield Remedy("smaller_model", "Use an fp8 or a GGUF version of the model.")


backend = ComfyUiBackend()
