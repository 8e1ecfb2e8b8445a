"""XGBoost on a GPU."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, was_read_by
from memkit.model import Remedy
from memkit.plugins import Case, Format

_REMEDIES = (
    Remedy(
        "quantile_matrix",
        "Keep only the binned data on the GPU. If an iterator feeds it already, use fewer and larger batches: each "
        "adds a sketch of its own. ExtMemQuantileDMatrix keeps the data in RAM.",
        "xgboost.QuantileDMatrix(X, y)",
    ),
    Remedy("fewer_bins", "Use fewer bins and shallower trees: sketches and histograms grow with both.", "max_bin=64"),
    Remedy("use_the_cpu", "Train on the CPU, where there is more memory.", 'device="cpu"'),
)


class XgboostBackend(Program):
    name = "xgboost"
    formats = (
        Format(
            name="xgboost-gpu",
            versions="XGBoost 1.2 and later",
            sample="Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation: out of memory\n"
            "- Free memory: 1073741824\n- Requested memory: 4294967296",
            keywords="error on worker",
            pattern=r"Memory allocation error on worker -?\d{1,6}(?:[^\n]{0,200}?(?:out.of.memory|MemoryAllocation))?",
            details=[r"Free memory: {free}", r"Requested memory: {requested}"],
            facts=evolve(ON_A_GPU, framework="xgboost"),
        ),
    )

    def account(self, case: Case) -> Account | None:
        return Account(_REMEDIES) if was_read_by(case, "xgboost-") else None


backend = XgboostBackend()
