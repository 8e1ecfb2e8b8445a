from memkit.plugins import Advice, Workload, equal_pieces, keyword_remedy

TEACHING = r"\bcoach\.py:teach:"


class CoachBackend:
    name = "coach"
    module = "coach"
    contract = 1

    def recognise(self, case):
        frame = case.trace.find(TEACHING)
        if frame is None:
            return None
        live = frame.variables  # empty for a pasted traceback
        return Workload(phase="train", batch_size=live.get("rows"), optimizer=live.get("optimizer"))

    def advise(self, case):
        if not case.fitting_batch:
            return Advice()
        live = case.trace.find(TEACHING).variables
        rows, pieces = equal_pieces(live["rows"] * live["accumulate"], case.fitting_batch)
        keywords = {"rows": rows, "accumulate": pieces}
        remedy = keyword_remedy("smaller_batch", "Run the same batch in pieces that fit.", teach=keywords)
        return Advice((remedy,), ruled_out=("split_batch", "mixed_precision", "checkpointing"))


backend = CoachBackend()
