"""``generate``."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from memkit.model import Remedy
from memkit.model import format_size as size
from memkit.plugins import Advice, Case, Footprint, Workload, keyword_remedy
from memkit_torch.libraries.transformers import models
from memkit_torch.libraries.transformers.loading import sixteen_bits

_GENERATING = r"transformers/generation[/_]utils\.py:generate:"
_IN_THE_CACHE = r"transformers/cache_utils\.py:"
# A cache below this share of the room beside the weights is not what filled it.
_LARGE_SHARE = 0.5
# While it reads the prompt, a layer holds about this many tensors of each of its two widths.
_WIDE_TENSORS, _NARROW_TENSORS = 3, 8
# Each new token replaces every layer's cache with a longer one, and the old blocks fit nothing.
_CACHE_SLACK = 1.3


def is_running(case: Case) -> bool:
    """The cache's frames are no sign: a model fills a cache in training too, unless it is told not to."""
    return bool(case.trace.find(_GENERATING))


def _variables(case: Case) -> Mapping[str, Any]:
    frame = case.trace.find(_GENERATING)
    return frame.variables if frame else {}


def recognise(case: Case) -> Workload:
    variables = _variables(case)
    model, prompt = variables.get("self"), variables.get("input_ids")
    config = models.text_config(model)
    if prompt is not None and hasattr(config, "num_attention_heads") and not config.is_encoder_decoder:
        return _sized(case, model, config, tuple(prompt.shape), variables["generation_config"].max_length)
    if case.trace.find(_IN_THE_CACHE):
        return Workload(phase="generate", situation="kv_cache", explanation="the cache of keys and values cannot grow")
    return Workload(phase="generate")


def _sized(case: Case, model: Any, config: Any, prompt: tuple[int, ...], longest: int) -> Workload:
    (rows, prompt_tokens), width = prompt, model.dtype.itemsize
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head_size * width
    inner_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    reading = prompt_tokens * (_WIDE_TENSORS * inner_size + _NARROW_TENSORS * config.hidden_size) * width
    weights = sum(weight.nbytes for weight in model.parameters() if weight.device.type not in ("cpu", "meta"))
    held = sum(holder.bytes for holder in case.holders if holder.category in ("parameters", "gradients", "optimizer"))
    footprint = Footprint(
        weight_bytes=weights,
        other_bytes=max(held - weights, 0),
        row_bytes=int(token_bytes * longest * _CACHE_SLACK) + reading,
    )
    workload = Workload(phase="generate", batch_size=rows, mixed_precision=width < 4, model=model)
    if getattr(config, "_attn_implementation", None) == "eager" and not case.trace.find(_IN_THE_CACHE):
        return workload  # the scores may be the larger part, and this arithmetic leaves them out
    cache = rows * longest * token_bytes
    if cache < _LARGE_SHARE * ((case.capacity_bytes or 0) - footprint.fixed_bytes) or cache < rows * reading:
        return evolve(workload, footprint=footprint)
    arithmetic = f"{rows:,} rows × {longest:,} tokens × {size(token_bytes)}"
    explanation = f"the cache of keys and values grows to {size(cache)} ({arithmetic})"
    return evolve(workload, footprint=footprint, situation="kv_cache", explanation=explanation)


def advise(case: Case) -> Advice:
    return Advice(tuple(_remedies(case)), ruled_out=("split_batch",))


def _remedies(case: Case) -> Iterator[Remedy]:
    settings: Any = _variables(case).get("generation_config")
    if "offloaded" not in (getattr(settings, "cache_implementation", None) or ""):
        text = "Keep the cache in RAM, with one layer's on the card at a time. The result is the same, but slower."
        yield keyword_remedy("offload", text, generate={"cache_implementation": '"offloaded"'})
    if case.fitting_batch:
        prompts = max(case.fitting_batch // max(settings.num_beams or 1, settings.num_return_sequences or 1), 1)
        code = f"outputs = [model.generate(ids, ...) for ids in input_ids.split({prompts})]"
        yield Remedy("smaller_batch", f"Generate for {prompts} prompts at a time, and split the mask likewise.", code)
    yield Remedy("shorter_context", "Lower max_new_tokens or num_beams, or shorten the prompts.")
    yield keyword_remedy("mixed_precision", "Load the model in 16 bits.", from_pretrained=sixteen_bits(case))
