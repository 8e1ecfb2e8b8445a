"""What ``watch`` found."""

from attrs import frozen

from memkit.model import Device, Diagnosis, Growth, Holder, Sample, format_size
from memkit.model._diagnosis import holder_lines
from memkit.model._text import page, wrapped
from memkit.model._value import Value


@frozen(kw_only=True)
class Report(Value):
    """The findings of a watch on the device that failed, leaked or was fullest. A notebook shows it as a page."""

    device: Device | None = None
    """``None`` is the host, where no framework used a GPU."""
    steps: int = 0
    seconds: float = 0
    peak_bytes: int | None = None
    cap_bytes: int | None = None
    timeline: tuple[Sample, ...] = ()
    growth: Growth | None = None
    holders: tuple[Holder, ...] = ()
    diagnosis: Diagnosis | None = None
    finished: bool = True
    """False for a report written while the run went on, which is all that a killed run leaves."""
    notes: tuple[str, ...] = ()
    """A sentence on each pool that was seen above its cap."""

    @property
    def leak(self) -> Growth | None:
        """The growth, if it is a leak."""
        return self.growth if self.growth and self.growth.is_leak else None

    @property
    def summary(self) -> str:
        """One line on the run."""
        unseen = "no peak seen (memkit.measure finds a brief one)" if self.device else "nothing measured"
        peak = unseen if self.peak_bytes is None else f"peak {format_size(self.peak_bytes)}"
        cap = f" of a {format_size(self.cap_bytes)} cap" if self.cap_bytes else ""
        steps = f"{self.steps} steps in " if self.steps else ""
        return f"{self.device or 'Host RAM'}: {peak}{cap}; {steps}{self.seconds:.1f} s."

    @property
    def verdict(self) -> str:
        """One or two sentences on growth."""
        if self.growth:
            return f"{'Leak. ' if self.leak else ''}{self.growth}"
        return (
            "No steady growth was seen." if self.steps else "No steps were marked or counted, so growth was not judged."
        )

    def __str__(self) -> str:
        lines = [self.summary, *(line for text in (*self.notes, self.verdict) for line in wrapped(text, ""))]
        if self.diagnosis:
            return f"{page(lines)}\n\n{self.diagnosis}"
        return page([*lines, *(holder_lines(self.holders) if self.holders else ())])

    def to_html(self) -> str:
        """A self-contained page."""
        from memkit.render.html import render

        return render(self, whole_page=True)

    def _repr_html_(self) -> str:
        from memkit.render.html import render

        return render(self, whole_page=False)
