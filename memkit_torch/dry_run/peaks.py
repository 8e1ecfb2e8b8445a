"""Finds the allocator's peak, where in the step it falls, and what is live at that moment."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from memkit._shipped import DryRun, Peak
from memkit.model import Category, Holder, Moment
from memkit_torch import internals
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.passes import Passes, Phase

# The allocator is asked after an operation whose result is at least this large. Asking costs more than most take.
_NOTABLE_BYTES = 1 << 18
# A census visits every tensor, so a new one waits until the peak has risen by this factor.
_NEW_CENSUS_FACTOR = 1.01
_NAMED_PER_CATEGORY = 5
_MOST_MOMENTS = 48
_NEW_UPDATE_FACTOR = 1.1
_PLACES = {
    "setup": "the setup, before the first pass",
    "forward": "the forward pass of step {}",
    "inference": "a pass without gradients",
    "backward": "the backward pass of step {}",
    "optimizer": "the optimizer's update in step {}",
    "between": "the code between passes, in step {}",
}
_ORIGINS: dict[Phase, tuple[Category, str]] = {
    "setup": ("other", "tensors made before the first pass"),
    "forward": ("activations", "outside any module"),
    "inference": ("activations", "outside any module"),
    "backward": ("activations", "made in the backward pass"),
    "optimizer": ("other", "the optimizer's temporaries"),
    "between": ("other", "tensors made between passes"),
}


class _Marks(NamedTuple):
    allocated: int = 0
    reserved: int = 0

    def raised_to(self, other: "_Marks") -> "_Marks":
        return _Marks(*map(max, self, other))


class _Course:
    """One step's moments, by the number of the look that took each. They thin out as the step goes on."""

    def __init__(self, step: int, stride: int) -> None:
        self.step, self.stride, self.looks = step, stride, 0
        self.peak: dict[int, Moment] = {}
        self.update: dict[int, Moment] = {}
        """The optimizer takes few operations, so its highest moment is kept apart, like the peak."""
        self._moments: dict[int, Moment] = {}

    def add(self, moment: Moment) -> None:
        self._moments[self.looks] = moment
        if len(self._moments) > _MOST_MOMENTS:
            self.stride *= 2
            self._moments = {look: one for look, one in self._moments.items() if look % self.stride == 0}

    @property
    def moments(self) -> tuple[Moment, ...]:
        return tuple(moment for _, moment in sorted((self._moments | self.update | self.peak).items()))


class Peaks:
    def __init__(self, run: DryRun, torch: Any, passes: Passes) -> None:
        self._run, self._torch, self._passes = run, torch, passes
        self._origins: WeakKeyDictionary[Any, tuple[Phase, tuple[int, ...]]] = WeakKeyDictionary()
        self._latest = self._highest = _Marks()
        self._since_reset: _Marks | None = None
        self._outside_bytes = self._counted_at = 0
        self._census: Counter[tuple[Category, str]] = Counter()
        self._where: str | None = None
        self._peak_phase: Phase = "setup"
        self._course = self._peak_course = _Course(step=0, stride=1)
        self._names: tuple[set[int], dict[int, str]] = set(), {}
        """The modules that there were when they were last named, and those names."""
        self._devices = {0}
        passes.before_change = self._look

    def add(self, outputs: list[Any]) -> None:
        notable = [tensor for tensor in outputs if tensor.nbytes >= _NOTABLE_BYTES and tensor.is_cuda]
        for tensor in notable:
            self._origins.setdefault(tensor.untyped_storage(), (self._passes.phase, self._passes.running))
            self._devices.add(tensor.get_device())
        if notable:
            self._look()

    def _fullest(self) -> tuple[int, Any]:
        """A job can spread over the cards of all its ranks."""
        every = {index: self._torch.cuda.memory_stats_as_nested_dict(index) for index in tuple(self._devices)}
        return max(every.items(), key=lambda item: item[1]["allocated_bytes"]["all"]["peak"])

    def _look(self) -> None:
        if not self._torch.cuda.is_initialized():
            return
        index, statistics = self._fullest()
        now = _Marks(*(statistics[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes")))
        if self._since_reset is not None or now.allocated < self._latest.allocated:
            self._since_reset = now.raised_to(self._since_reset or now)
        if self._course.step != self._run.steps:
            self._course = _Course(self._run.steps, self._course.stride)
        self._follow_course(index, statistics["allocated_bytes"]["all"]["current"])
        if now.allocated > self._highest.allocated:
            self._note_peak(index, now.allocated)
        self._course.looks += 1
        self._latest, self._highest = now, self._highest.raised_to(now)

    def _follow_course(self, index: int, live: int) -> None:
        course = self._course
        highest_update = max((sum(moment.held.values()) for moment in course.update.values()), default=0)
        if self._passes.phase == "optimizer" and live > highest_update * _NEW_UPDATE_FACTOR:
            course.update = {course.looks: self._moment(self._take_census(index, {}), live)}
        elif course.looks % course.stride == 0 and self._passes.phase != "setup":  # loading is no part of a step
            course.add(self._moment(self._take_census(index, {}), live))

    def _note_peak(self, index: int, allocated: int) -> None:
        phase = self._passes.phase
        self._where = _PLACES[phase].format(self._run.steps + 1)
        is_elsewhere = phase != self._peak_phase or self._course is not self._peak_course
        if is_elsewhere or allocated > self._counted_at * _NEW_CENSUS_FACTOR:
            self._counted_at, self._peak_phase, self._peak_course = allocated, phase, self._course
            if (modules := set(self._passes.modules)) != self._names[0]:
                self._names = modules, self._module_names()
            self._census = self._take_census(index, self._names[1])
        self._course.peak = {self._course.looks: self._moment(self._census, allocated)}

    def _moment(self, census: Counter[tuple[Category, str]], allocated: int) -> Moment:
        held: Counter[Category] = Counter({_ORIGINS[self._passes.phase][0]: max(allocated - census.total(), 0)})
        for (category, _), size in census.items():
            held[category] += size
        return Moment(phase=self._passes.phase, held=dict(+held))

    def measure(self) -> Peak | None:
        self._look()
        if not self._torch.cuda.is_initialized():
            return None
        index, statistics = self._fullest()
        if not self._highest.allocated and not statistics["num_ooms"]:
            return None
        free, total = self._torch.cuda.mem_get_info(index)
        self._outside_bytes = max(self._outside_bytes, total - free - statistics["reserved_bytes"]["all"]["current"])
        reported = self._since_reset or self._highest
        return Peak(
            allocated_bytes=reported.allocated,
            reserved_bytes=reported.reserved,
            needed_bytes=min(self._highest.reserved + self._outside_bytes, total),
            live_bytes=statistics["allocated_bytes"]["all"]["current"],
            where=self._where,
            holders=tuple(sorted(self._holders(), key=lambda holder: -holder.bytes)),
            moments=self._peak_course.moments,
            paged_bytes=ctypes.c_size_t.in_dll(ctypes.CDLL(None), "gpusim_managed_bytes").value,
            failures=statistics["num_ooms"],
            batches_vary=self._passes.batches_vary,
        )

    def _take_census(self, index: int, names: dict[int, str]) -> Counter[tuple[Category, str]]:
        owners: dict[Any, tuple[Category, str]] = {}
        for storage, (phase, modules) in list(self._origins.items()):
            category, name = _ORIGINS[phase]
            # A loss is often a module made for one call, and gone by now.
            owners[storage] = category, next((names[module] for module in modules if module in names), name)
        for category, name, tensor in self._model_tensors(names):
            if (storage := internals.local_storage(tensor)) is not None:
                owners[storage] = category, name
        census: Counter[tuple[Category, str]] = Counter()
        for storage, owner in owners.items():
            census[owner] += storage.nbytes() if storage.device.index == index else 0
        return +census

    def _module_names(self) -> dict[int, str]:
        """Each module's path in the largest model around it. Layers that differ only in number share a name."""
        modules = {key: module for key, module in self._passes.modules.items() if hasattr(module, "named_modules")}
        families = [list(module.children()) for module in modules.values()]
        inner = {id(child) for family in families for child in family}
        repeated = {id(child) for family in families if len(set(map(type, family))) == 1 for child in family}
        kinds = [Counter(map(type, family)) for family in families]
        # As in a Sequential that alternates between two kinds of layer.
        alternating = {
            id(child)
            for family, counts in zip(families, kinds, strict=True)
            for child in family
            if len(counts) > 1 and counts[type(child)] > _NAMED_PER_CATEGORY
        }
        names: dict[int, str] = {}
        for root in (module for key, module in modules.items() if key not in inner):
            for path, module in root.named_modules(prefix=type(root).__name__):
                name = re.sub(r"\.\d+\b" if id(module) in repeated else r"\.\d+(?=\.)", ".*", path)
                if id(module) in alternating:
                    name = re.sub(r"\.\d+$", f".* ({type(module).__name__})", name)
                names[id(module)] = max(name, names.get(id(module), ""), key=lambda name: name.count("."))
        return names

    def _model_tensors(self, names: dict[int, str]) -> Iterator[tuple[Category, str, Any]]:
        for optimizer in list(self._passes.optimizers.values()):
            for tensor in tensors_in(optimizer.state):
                yield "optimizer", f"{type(optimizer).__name__}'s state", tensor
            for tensor in tensors_in([group["params"] for group in optimizer.param_groups]):
                yield from _with_gradient("outside any module", tensor)
        for key, module in list(self._passes.modules.items()):
            for tensor in internals.own_tensors(module):
                yield from _with_gradient(names.get(key, type(module).__name__), tensor)

    def _holders(self) -> Iterator[Holder]:
        """They add up to the peak. Compiled code makes its tensors out of sight, so much of a pass can be unnamed."""
        census = self._census.copy()
        category = _ORIGINS[self._peak_phase][0]
        census[category, "workspaces and unnamed tensors"] = self._highest.allocated - census.total()
        for category in dict.fromkeys(category for category, _ in census):
            sizes = [(name, size) for (kind, name), size in (+census).most_common() if kind == category]
            yield from (Holder(category=category, name=name, bytes=size) for name, size in sizes[:_NAMED_PER_CATEGORY])
            if rest := sizes[_NAMED_PER_CATEGORY:]:
                yield Holder(
                    category=category, name=f"{len(rest)} smaller holders", bytes=sum(size for _, size in rest)
                )


def _with_gradient(name: str, tensor: Any) -> Iterator[tuple[Category, str, Any]]:
    yield "parameters", name, tensor
    if tensor.is_leaf and tensor.grad is not None:
        yield "gradients", name, tensor.grad
