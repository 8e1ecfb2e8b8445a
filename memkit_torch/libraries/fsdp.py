"""PyTorch's fully sharded data parallelism, from its frames."""

from memkit.model import Remedy
from memkit.plugins import Advice, Case, Workload

_FSDP = r"torch[/\\]distributed[/\\](?:_composable[/\\])?fsdp[/\\]"
_CLONE_FAILED = r"Failed to clone\(\) tensor with name"
_SAVE_THROUGH_THE_HOST = """\
config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config): state = model.state_dict()"""


class FsdpBackend:
    name = "fsdp"
    module = None
    contract = 1

    def recognise(self, case: Case) -> Workload | None:
        if case.trace.mentions(_CLONE_FAILED) or case.trace.find(rf"{_FSDP}.*(?<!load_)state_dict\w*:"):
            explanation = "FSDP is gathering the whole model on one card to save it"
            return Workload(phase="save", situation="checkpoint", explanation=explanation)
        if case.trace.find(rf"{_FSDP}.*:(?:__init__|fully_shard):"):
            explanation = "FSDP is moving the weights to the card before it shards them"
            return Workload(phase="load", situation="weights", explanation=explanation)
        return Workload() if case.trace.find(_FSDP) else None

    def advise(self, case: Case) -> Advice:
        remedies = [
            Remedy("checkpoint_on_host", "Gather the state in RAM, on rank 0 alone.", _SAVE_THROUGH_THE_HOST),
            Remedy("offload", "Keep the shards in RAM.", "FSDP(..., cpu_offload=CPUOffload(offload_params=True))"),
        ]
        if case.failure.phase == "load":
            text = "Leave the model on the CPU, and wrap it block by block, so that one block is gathered at a time."
            code = "FSDP(..., auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.cuda.current_device())"
            remedies.append(Remedy("smaller_model", text, code))
        is_damaged = case.trace.mentions(_CLONE_FAILED)
        evidence = ("FSDP went on without that tensor's copy, so do not trust the saved checkpoint.",)
        return Advice(tuple(remedies), evidence if is_damaged else (), ruled_out=("split_batch",))


backend = FsdpBackend()
