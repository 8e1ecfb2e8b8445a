"""Schedulers, containers and hosted notebooks, which kill a job that passes its limit of RAM."""

from attrs import evolve

from memkit.model import Failure, Remedy, format_size, parse_size
from memkit.plugins import Advice, Case, Excerpt, Format, with_allocator

_KILLED = Failure(framework="os", memory="host")
_MIB = 1 << 20
_GIB = 1 << 30
# No job that Slurm kills has a smaller limit, so a smaller number is in KiB.
_SMALLEST_SLURM_LIMIT = 64 * _MIB

# For each format: how to ask for more, and the line to paste, with {} for whole GiB.
_ASKING = {
    "slurm-oom": ("Ask Slurm for more RAM with --mem; sacct's MaxRSS tells how much.", "#SBATCH --mem={}G"),
    "lsf-memory-limit": ("Ask LSF for more RAM, with -M and rusage[mem].", '#BSUB -M {0}GB -R "rusage[mem={0}GB]"'),
    "pbs-memory-limit": ("Ask PBS for more RAM: mem, or vmem if that is what it names.", "#PBS -l mem={}gb"),
    "sge-memory-limit": ("Ask Grid Engine for more with -l h_vmem, which counts for each slot.", None),
    "container-oom": ("Raise the container's limit (resources.limits.memory, --memory).", "memory: {}Gi"),
    "dask-worker": ("Give each Dask worker more with --memory-limit, or use smaller partitions.", None),
    "hosted-app": ("Give the service more RAM in its host's settings, or let it serve fewer requests at once.", None),
    "cloud-job": ("Choose a machine type with more RAM. A larger GPU does not help.", None),
}


def _with_usage(failure: Failure, used: int, limit: int) -> Failure:
    return with_allocator(evolve(failure, notes=(f"It was using {format_size(used)}.",)), limit_bytes=limit)


def _slurm(failure: Failure, excerpt: Excerpt) -> Failure:
    """Older versions count KiB and newer ones bytes, and neither says which."""
    if "cap" not in excerpt.fields:
        return failure
    used, limit = int(excerpt.fields["used"]), int(excerpt.fields["cap"])
    is_in_bytes = limit >= _SMALLEST_SLURM_LIMIT and limit % _MIB == 0 and used % 1024 == 0
    return _with_usage(failure, used, limit) if is_in_bytes else _with_usage(failure, used << 10, limit << 10)


def _with_stated_usage(failure: Failure, excerpt: Excerpt) -> Failure:
    if "cap" not in excerpt.fields:
        return failure
    used, limit = (parse_size(excerpt.fields[name], binary=True) for name in ("used", "cap"))
    return _with_usage(failure, used, limit)


class SchedulersBackend:
    name = "schedulers"
    module = None
    contract = 1
    formats = (
        Format(
            name="slurm-oom",
            versions="Slurm",
            sample="slurmstepd: error: Detected 1 oom_kill event in StepId=42.0.\nMemory Efficiency: 99.9% of 8.00 GB",
            keywords=["oom-kill", "oom_kill", ": Out Of Memory", "memory limit", "OUT_OF_ME"],
            pattern=r"""
                Detected [1-9]\d* oom[-_]kill event|tasks? [\d,-]+: Out Of Memory|[Ee]xceeded (?:job|step) memory limit
                |(?:Job|Step) [\w.]{1,40} exceeded (?:virtual )?memory limit
                (?: \((?P<used>\d{1,20})(?: > |\s)(?P<cap>\d{1,20})\))?
                |State[:=] OUT_OF_MEMORY|OUT_OF_ME(?:\+|MORY 0:125)
            """,
            details=r"Memory Efficiency: [\d.]{1,8}% of {limit}",
            facts=_KILLED,
            refine=_slurm,
        ),
        Format(
            name="lsf-memory-limit",
            versions="LSF",
            sample="TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\nMax Memory : 4096 MB\n"
            "Total Requested Memory : 4096.00 MB",
            keywords="TERM_MEMLIMIT",
            pattern=r"TERM_MEMLIMIT: job killed(?: after reaching LSF memory usage limit)?",
            details=[r"Max Memory : {peak}", r"Total Requested Memory : {limit}"],
            facts=_KILLED,
        ),
        Format(
            name="pbs-memory-limit",
            versions="PBS, Torque and Moab",
            sample="=>> PBS: job killed: mem 8400000kb exceeded limit 8388608kb",
            keywords=["job killed:", "memory resource limit", "MEM usage hard", "Cgroup mem"],
            pattern=r"""
                job killed: p?v?mem (?:job total )?(?P<used>\d{1,20}(?: [kmg]b)?) exceeded
                \s?limit (?P<cap>\d{1,20}(?: [kmg]b)?)
                |Job exceeded a memory resource limit|exceeded MEM usage hard limit|Cgroup mem(?:sw)? limit exceeded
            """,
            facts=_KILLED,
            refine=_with_stated_usage,
        ),
        Format(
            name="sge-memory-limit",
            versions="Grid Engine",
            sample='job 42 exceeds job hard limit "h_vmem" of queue "all.q" (8600000000.0 > limit:8589934592.0)',
            keywords=['"h_vmem"', '"h_rss"', "execd enforced"],
            pattern=r"""
                exceeds job (?:master )?hard limit "h_(?:vmem|rss)"|execd enforced h_(?:vmem|rss) limit
            """,
            details=r"\((?P<used>\d{1,20})\.\d{1,8} >? limit:(?P<cap>\d{1,20})",
            facts=_KILLED,
            refine=_with_stated_usage,
        ),
        Format(
            name="sge-some-limit",
            versions="Grid Engine",
            sample="failed 37 : qmaster enforced h_rt, h_cpu, or h_vmem limit",
            keywords="qmaster enforced",
            pattern=r"qmaster enforced h_rt, h_cpu, or h_vmem limit",
            facts=evolve(_KILLED, certain=False),
        ),
        Format(
            name="container-oom",
            versions="Kubernetes and Docker",
            sample="Reason: OOMKilled\nExit Code: 137\nLimits:\n  memory: 4Gi",
            keywords="OOMKilled",
            pattern=r"OOMKilled",
            details=r"Limits:(?:(?!Requests)[\s\S]){0,200}?memory: {limit}",
            facts=_KILLED,
        ),
        Format(
            name="host-eviction",
            versions="Kubernetes, Colab and Kaggle",
            sample="The node was low on resource: memory.",
            keywords=["resource: memory", "available RAM", "notebook tried to"],
            pattern=r"""
                low on resource: memory|crashed after using all available RAM
                |notebook tried to allocate more memory than is available
            """,
            facts=_KILLED,
        ),
        Format(
            name="cloud-job",
            versions="Vertex AI and SageMaker",
            sample="The replica workerpool0-0 ran out-of-memory and exited with a non-zero status of 137(SIGKILL).",
            keywords=["ran out-of-memory", "type with more memory", "Replicas low on"],
            pattern=r"""
                replica [\w\s-]{1,40}? ran out-of-memory|use an instance type with more memory|Replicas low on memory
            """,
            facts=_KILLED,
        ),
        Format(
            name="hosted-app",
            versions="Cloud Run, Lambda, Heroku and Streamlit",
            sample="Memory limit of 512 MiB exceeded with 530 MiB used.",
            keywords=["exceeded with", "Runtime.OutOfMemory", "Error R15", "using too much memory"],
            pattern=r"""
                Memory limit of {limit} exceeded with {peak} used
                |(?:Memory Size: {limit} Max Memory Used: {peak}[^\n]{0,100}?)?Runtime\.OutOfMemory
                |Error R15 \(Memory quota|over its resource limits[\s\S]{0,40}?using too much memory
            """,
            facts=_KILLED,
        ),
        Format(
            name="dask-worker",
            versions="Dask",
            sample="distributed.nanny - WARNING - Worker exceeded 95% memory budget. Restarting",
            keywords="memory budget",
            pattern=r"exceeded \d{1,3}% memory budget\. Restart",
            facts=_KILLED,
        ),
        Format(
            name="time-limit",
            role="lookalike",
            versions="Slurm, LSF and PBS",
            sample="slurmstepd: error: *** JOB 42 ON node1 CANCELLED AT 2026-03-01T12:00:00 DUE TO TIME LIMIT ***",
            keywords=["DUE TO ", "TERM_RUNLIMIT", "TERM_OWNER", "job killed:"],
            pattern=r"DUE TO (?:TIME LIMIT|PREEMPTION)|TERM_(?:RUNLIMIT|OWNER)|job killed: (?:walltime|cput|ncpus)",
            facts=Failure(memory="host"),
        ),
    )

    def advise(self, case: Case) -> Advice:
        if case.failure.format not in _ASKING:
            return Advice()
        text, line = _ASKING[case.failure.format]
        limit = case.failure.allocator.limit_bytes if case.failure.allocator else None
        # A job is killed on its way up, so what it had reached is only a lower bound.
        code = line.format(-(-2 * limit // _GIB)) if line and limit else None
        return Advice((Remedy("job_memory", text, code),))


backend = SchedulersBackend()
