"""A memkit backend for JAX. memkit reads XLA's messages itself; this adds all that is particular to JAX."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from memkit.model import Allocator, Device, LimitError, Remedy
from memkit.plugins import Advice, Case, Pool, Share, imported

_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_NEWER_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"


def _bridge() -> Any:
    """JAX's one private module that this backend needs: it makes the devices."""
    return imported("jax._src.xla_bridge")


def _gpus() -> list[Any]:
    """The GPUs, without starting JAX."""
    client = _bridge()._backends.get("cuda")
    return list(client.local_devices()) if client else []


class JaxBackend:
    name = "jax"
    module = "jax"
    contract = 1

    # Remedies

    def advise(self, case: Case) -> Advice:
        remedies = [
            Remedy("checkpointing", "", "block = jax.checkpoint(block)"),
            Remedy("mixed_precision", "", "x = x.astype(jax.numpy.bfloat16)"),
            Remedy("fix_leak", "", "losses.append(float(loss))"),
        ]
        if "growth" in case.settings:
            remedies.append(Remedy("defragment", "Let JAX take its pool in one piece.", f"export {_PREALLOCATE}=true"))
        else:
            text = "Stop JAX from taking most of the card at its start."
            remedies.append(Remedy("leave_room", text, f"export {_PREALLOCATE}=false"))
        return Advice(tuple(remedies))

    # Limits

    adjustable = False

    def call_before_start(self, callback: Callable[[], None]) -> None:
        make_backends = _bridge().backends

        @functools.wraps(make_backends)
        def backends() -> Any:
            if not _bridge()._backends and imported("jax").config.jax_platforms != "cpu":
                callback()
            return make_backends()

        _bridge().backends = backends

    def has_started(self) -> bool:
        return bool(_gpus())

    def check_share(self, share: Share) -> None:
        if any(share.caps) and os.environ.get(_ALLOCATOR, "bfc") not in ("bfc", "default"):
            raise LimitError(f"No cap holds under {_ALLOCATOR}={os.environ[_ALLOCATOR]}. Unset it.")
        if 0 in share.caps and not share.off_device:
            raise LimitError("JAX has one cap for all cards, and one card has no room for it. Use shares=.")

    def apply_share(self, share: Share) -> list[str]:
        self.check_share(share)
        if share.off_device:
            imported("jax").config.update("jax_platforms", "cpu")
            return ["jax_platforms=cpu"]
        knobs = {} if share.grow and _PREALLOCATE in os.environ else {_PREALLOCATE: str(not share.grow).lower()}
        # One fraction serves every card, so the tightest one counts. A lower one of the user's stands.
        cards = zip(share.caps, share.devices, strict=True)
        if fractions := [cap / device.total_bytes for cap, device in cards if cap and device.total_bytes]:
            variable = _NEWER_FRACTION if _NEWER_FRACTION in os.environ else _FRACTION
            knobs[variable] = str(min(*fractions, float(os.environ.get(variable, 1))))
        os.environ.update(knobs)
        return [f"{name}={value}" for name, value in knobs.items()]

    # Usage

    def report_usage(self) -> list[Pool]:
        is_capped = _FRACTION in os.environ or _NEWER_FRACTION in os.environ
        grows = os.environ.get(_PREALLOCATE, "").lower() in ("false", "0")
        pools = []
        for gpu in _gpus():
            figures = gpu.memory_stats() or {}
            allocator = Allocator(
                allocated_bytes=figures.get("bytes_in_use"),
                peak_bytes=figures.get("peak_bytes_in_use"),
                reserved_bytes=figures.get("pool_bytes"),
                limit_bytes=figures.get("bytes_limit"),
                limit_kind="pool" if is_capped else None,
                settings=("growth",) if grows else (),
            )
            pools.append(Pool(Device(kind="gpu", index=gpu.local_hardware_id), allocator))
        return pools

    # Batches

    def is_array(self, value: object) -> bool:
        return isinstance(value, imported("jax").Array)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return imported("jax").numpy.concatenate(arrays)

    def wait_for(self, array: Any) -> None:
        array.block_until_ready()


backend = JaxBackend()
