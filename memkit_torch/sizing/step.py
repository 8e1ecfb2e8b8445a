"""Finds the model, the batch and the optimizer of a failed step in its frames, and sizes the whole step."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from attrs import evolve

from memkit._shipped import is_library_file
from memkit.plugins import Case, Footprint, imported
from memkit_torch import holders, internals
from memkit_torch.batches import tensors_in
from memkit_torch.sizing import optimizers
from memkit_torch.sizing.purity import is_repeatable
from memkit_torch.sizing.rehearsal import Call, rehearse
from memkit_torch.sizing.stand_in import has_another_forward

# A rehearsal that leaves out more of the trained weights than this has seen only a part of the step.
_LEAST_COVERAGE = 0.9
# The loss and its backward pass hold this many tensors of one size at once.
_COPIES_AT_THE_LOSS = 3
_PAST_THE_FORWARD_PASS = (
    r"torch/(?:_tensor|autograd/\w+)\.py:(?:backward|grad):|functional\.py:(?:cross_entropy|\w+_loss):"
    r"|transformers/loss/loss_utils\.py:"
)
_WRAPPERS = ("DistributedDataParallel", "OptimizedModule")
# Their bytes can be counted, but their kernels cannot be rehearsed.
_QUANTISED = ("Params4bit", "Int8Params")


class SizedStep:
    def __init__(self, case: Case) -> None:
        self._case, self._torch = case, imported("torch")
        self.caveat: str | None = None
        """Why ``footprint`` could not size a row, or what it left out."""

    def _instances(self, kind: type, *, users: bool) -> Iterator[Any]:
        """The variables of this type, in the user's frames or in all, and those that a variable has as attributes."""
        for frame in reversed(self._case.trace.frames):
            if users and is_library_file(frame.file):
                continue
            for value in frame.variables.values():
                has_attributes = users and type(value).__dictoffset__ and not callable(value)
                members = object.__getattribute__(value, "__dict__").values() if has_attributes else ()
                yield from (item for item in (value, *members) if issubclass(type(item), kind))

    @cached_property
    def call(self) -> Call | None:
        """The outermost call of a model."""
        workload = self._case.workload
        if isinstance(workload.inputs, tuple):
            return Call(workload.model, workload.inputs, {}, workload.method)
        if workload.inputs is not None:
            return Call(workload.model, (), workload.inputs, workload.method)
        return next(self._running_calls(), None)

    def _running_calls(self) -> Iterator[Call]:
        frames = self._case.trace.frames
        # A trainer may reach the user's step through a call of the model, which is then no forward pass.
        start = max((index for index, frame in enumerate(frames) if frame.function.endswith("_step")), default=0)
        for frame in frames[start:]:
            model = frame.variables.get("self")
            is_call = internals.is_module_call(frame.file, frame.function) and model is not None
            if is_call and type(model).__name__ not in _WRAPPERS:
                yield Call(model, frame.variables["args"], frame.variables["kwargs"], keeps_output=True)

    @cached_property
    def optimizer(self) -> Any:
        if self._case.workload.optimizer is not None:
            return optimizers.unwrapped(self._case.workload.optimizer)
        found = [optimizers.unwrapped(one) for one in self._instances(self._torch.optim.Optimizer, users=True)]
        return next((one for one in found if "param_groups" in vars(one)), None)

    @cached_property
    def _tensors(self) -> list[Any]:
        tensors = self._instances(self._torch.Tensor, users=False)
        return [tensor for tensor in tensors if type(tensor) is self._torch.Tensor and tensor.device.type != "cpu"]

    @cached_property
    def has_graph(self) -> bool:
        return any(tensor.grad_fn is not None for tensor in self._tensors)

    @property
    def has_activations(self) -> bool:
        """Whether a graph is waiting for its backward pass. An earlier step's loss keeps only an empty one."""
        return any(tensor.grad_fn is not None and tensor.numel() > 1 for tensor in self._tensors)

    @cached_property
    def autocast(self) -> Any:
        """The type in which the step computed, if that is narrower than its weights'."""
        torch = self._torch
        if not self.call or all(weight.dtype != torch.float32 for weight in self.call.model.parameters()):
            return None
        seen = next((one.dtype for one in self._tensors if one.dtype in (torch.float16, torch.bfloat16)), None)
        return seen or (torch.bfloat16 if self._case.workload.mixed_precision else None)

    @cached_property
    def _inputs(self) -> list[Any]:
        arguments = [self.call.args, self.call.kwargs] if self.call else []
        return [tensor for tensor in tensors_in(arguments) if tensor.ndim]

    @property
    def rows(self) -> int | None:
        if self._case.workload.batch_size:
            return self._case.workload.batch_size
        modules = self.call.model.modules() if self.call else ()
        is_time_first = any(vars(module).get("batch_first") is False for module in modules)
        return len(self._inputs[0]) if self._inputs and not is_time_first else None

    def footprint(self, *, is_training: bool) -> Footprint | None:
        fixed = self._fixed_part(is_training)
        if fixed is None or not self.rows:
            return fixed
        if rehearsed := self._by_rehearsal(fixed, self.rows, is_training):
            return rehearsed
        if self._case.workload.method:  # it may do more than compute, and yet call a model that does not
            inner = evolve(self._case, workload=evolve(self._case.workload, method=None, inputs=None))
            step = SizedStep(inner)
            footprint, self.caveat = step.footprint(is_training=is_training), step.caveat
            return footprint
        by_the_peak = self._by_the_peak(fixed, self.rows)
        self.caveat = None if by_the_peak else self._why_unsized()
        return by_the_peak or fixed

    def _why_unsized(self) -> str | None:
        if not self.call:
            return None
        if not self._is_plain:
            reason = "its weights are quantised or sharded"
        elif not is_repeatable(self.call.model, self.call.method or "forward"):
            reason = "the model's code may do more than compute, as when it prints, draws from random or sets a global"
        else:
            reason = "the model does not run without its values, or is only a part of the step"
        return f"No batch size is given: memkit could not try the step on empty tensors, since {reason}."

    @property
    def _is_plain(self) -> bool:
        return all(type(weight) is self._torch.nn.Parameter for weight in self._weights)

    @cached_property
    def _weights(self) -> list[Any]:
        models = [self._case.workload.model, self.call.model if self.call else None]
        weights = [weight for model in models if model is not None for weight in model.parameters()]
        trained = optimizers.trained_weights(self.optimizer) if self.optimizer else []
        if any(map(optimizers.is_sharded, trained)):  # while a block runs, it has a whole copy in place of its shards
            weights = list(filter(optimizers.is_sharded, weights))
        weights += trained
        return list({id(weight): weight for weight in weights}.values())

    def _fixed_part(self, is_training: bool) -> Footprint | None:
        weights = self._weights
        can_be_counted = all(type(weight).__name__ in ("Parameter", "DTensor", *_QUANTISED) for weight in weights)
        if not weights or not can_be_counted or len({weight.device for weight in weights}) > 1:
            return None
        if not self._is_plain and weights[0].device.type == "cpu":  # offloaded
            return None
        footprint = Footprint(weight_bytes=sum(map(optimizers.bytes_here, weights)))
        if not is_training:
            gradients = sum(optimizers.bytes_here(weight) for weight in weights if weight.grad is not None)
            state = optimizers.existing_state(self.optimizer) if self.optimizer else 0
            return self._with_the_rest(evolve(footprint, gradient_bytes=gradients, optimizer_bytes=state))
        if not self.optimizer or not (cost := optimizers.cost_of(self.optimizer)):
            return None
        gradients = sum(map(optimizers.bytes_here, optimizers.trained_weights(self.optimizer)))
        footprint = evolve(footprint, gradient_bytes=gradients, optimizer_bytes=cost.state_bytes)
        return self._with_the_rest(evolve(footprint, update_bytes=cost.update_bytes))

    def _with_the_rest(self, footprint: Footprint) -> Footprint:
        other = footprint.beside(self._case.holders).other_bytes
        # The batch itself shrinks with the batch.
        batch = sum(tensor.nbytes for tensor in self._inputs if tensor.grad_fn is None and tensor.device.type != "cpu")
        return evolve(footprint, other_bytes=max(other - batch, 0))

    def _by_rehearsal(self, fixed: Footprint, rows: int, is_training: bool) -> Footprint | None:
        device = next((tensor.device for tensor in self._inputs if tensor.device.type != "cpu"), None)
        call = self._call_to_rehearse() if self._is_plain else None
        if not call or not self.call or device is None or (is_training and not self._covers_the_step(self.call)):
            return None
        cost = rehearse(call, rows, device, is_training=is_training, autocast=self.autocast)
        if not cost or not cost.row_bytes:
            return None
        if call is not self.call:
            self.caveat = (
                f"Only {type(call.model).__name__} was sized, since a library has replaced the forward around it. If "
                "that batch fails too, halve it."
            )
        # A freed block that a smaller tensor has split cannot serve the next large one. In training the gradients do
        # that, and in inference, where few tensors are live, any of them.
        trained = optimizers.trained_weights(self.optimizer) if is_training else []
        split_by_gradients = max((weight.nbytes for weight in trained), default=0)
        return evolve(
            fixed,
            row_bytes=cost.row_bytes + self._upstream_bytes() // rows,
            score_bytes=cost.score_bytes,
            hole_bytes=0 if is_training else cost.largest_bytes,
            pass_bytes=cost.shared_bytes + split_by_gradients,
        )

    def _call_to_rehearse(self) -> Call | None:
        """Where a library has replaced the model's forward, as TRL does to fuse the loss, the call inside that one."""
        if not self.call:
            return None
        most = len(list(self.call.model.parameters())) / 2
        replaced = (module for module in self.call.model.modules() if has_another_forward(module))
        outer = next((module for module in replaced if len(list(module.parameters())) > most), None)
        if outer is None:
            return self.call
        return next(
            (call for call in self._running_calls() if any(call.model is one for one in outer.children())), None
        )

    def _covers_the_step(self, call: Call) -> bool:
        """Whether this call, with what ran before it, goes through the weights that are trained."""
        own, reached = {id(weight) for weight in call.model.parameters()}, set()
        waiting, seen = [tensor.grad_fn for tensor in self._inputs], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                reached.add(id(getattr(node, "variable", None)))
                waiting += [following for following, _ in node.next_functions]
        if own and own <= reached:  # it is one tick of a loop, and there is no telling how many follow
            return False
        trained = optimizers.trained_weights(self.optimizer)
        covered = sum(weight.nbytes for weight in trained if id(weight) in own or id(weight) in reached)
        return covered >= _LEAST_COVERAGE * sum(weight.nbytes for weight in trained)

    def _upstream_bytes(self) -> int:
        """What the part of the forward pass before this call has saved."""
        seen: dict[int, object] = {}
        held = (
            one for tensor in self._inputs for one in holders.list_holdings(tensor, self._case.failure.device, seen)
        )
        weights = {weight.untyped_storage().data_ptr() for weight in self._weights}
        return sum({one.address: one.bytes for one in held if one.indirect and one.address not in weights}.values())

    def _by_the_peak(self, fixed: Footprint, rows: int) -> Footprint | None:
        """Once the forward pass is over, the allocator has seen nearly all that the batch needs."""
        failure = self._case.failure
        peak = failure.allocator.peak_bytes if failure.allocator else None
        if not peak or not failure.requested_bytes or not self._case.trace.find(_PAST_THE_FORWARD_PASS):
            return None
        state = optimizers.existing_state(self.optimizer) if self.optimizer else 0
        batch = peak + _COPIES_AT_THE_LOSS * failure.requested_bytes - fixed.weight_bytes - state - fixed.other_bytes
        return evolve(fixed, row_bytes=batch // rows) if batch > rows else None
