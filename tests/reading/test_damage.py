"""Text as people bring it reads like the clean text."""

import gzip
import html
import io
import json
import textwrap

import pytest
from attrs import evolve
from hypothesis import example, given
from hypothesis import strategies as st
from messages import STEPS, prefixed, tensorflow_oom, torch_oom, traceback

import memkit
from memkit.reading.blocks import ALWAYS_READ, BLOCK
from memkit.reading.matching import known_formats

SAMPLES = [form.sample for _, form in known_formats() if form.role in ("error", "detail", "attempt")]
SAMPLES += [
    torch_oom(middle="Process 7 has 6.00 GiB memory in use. Process 8 has 1.20 GiB memory in use. ", live="1.00 GiB")
]
LOG = STEPS + traceback(torch_oom())


def wrapped(text, width):
    return "\n".join(
        textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False) for line in text.splitlines()
    )


def folded(text, width):
    return "\n".join(line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width))


def boxed(text, width):
    lines = wrapped(text, width).splitlines()
    return "\n".join([f"╭{'─' * width}╮", *(f"│ {line:<{width}} │" for line in lines), f"╰{'─' * width}╯"])


DAMAGE = {
    "nothing": lambda text: text,
    "quoted": lambda text: prefixed("> > ", text),
    "commented": lambda text: prefixed("# ", text),
    "pytest": lambda text: prefixed("E       ", text),
    "markdown": lambda text: f"**Error**\n```\n{text}\n```",
    "colour": lambda text: "\n".join(f"\x1b[1;31m{line}\x1b[0m" for line in text.splitlines()),
    "timestamps": lambda text: prefixed("2026-03-01T12:00:00.123Z ", text),
    "rank": lambda text: prefixed("[rank3]: ", text),
    "ray": lambda text: prefixed("\x1b[36m(Worker pid=12)\x1b[0m ", text),
    "vllm": lambda text: prefixed("(EngineCore pid=9) ERROR 03-01 12:00:00 [core.py:330] ", text),
    "progress": lambda text: f" 10%|█   | 1/10\r 20%|██  | 2/10\r{text}\n 20%|██  | 2/10\r",
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "json": lambda text: json.dumps({"error": text}),
    "json twice": lambda text: json.dumps({"log": json.dumps({"error": text})}),
    "html": lambda text: html.escape(text).replace("\n", "<br>"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "stray bytes": lambda text: f"\x00\ufffd\udc80{text}\x07",
}


def answer(source):
    diagnosis = memkit.diagnose(source)
    failure = evolve(diagnosis.failure, message=None, ranks=())
    # A rank's prefix is more than damage: it tells that the other processes may be ranks too.
    return diagnosis.cause, failure, [remedy for remedy in diagnosis.remedies if remedy.id != "spread_ranks"]


@pytest.mark.parametrize("damage", DAMAGE)
@example(sample="train.sh: line 3: 4242 Killed python train.py", layout=folded, width=69)
@example(sample="RuntimeError: CUDA error: out of memory", layout=folded, width=80)
@given(
    sample=st.sampled_from(SAMPLES), layout=st.sampled_from([wrapped, folded, boxed, None]), width=st.integers(60, 130)
)
def test_paste_damage_does_not_change_the_answer(damage, sample, layout, width):
    if layout is folded and damage in ("timestamps", "vllm"):  # a terminal folds a line after the logger stamps it
        text = folded(DAMAGE[damage](sample), width)
    else:
        text = DAMAGE[damage](layout(sample, width) if layout else sample)
    assert answer(text) == answer(sample)


@given(st.lists(st.sampled_from(" ".join(SAMPLES).split(" ")) | st.text(max_size=8) | st.just("9" * 5000), max_size=60))
def test_no_text_raises_or_reaches_the_terminal(words):
    for diagnosis in [memkit.diagnose(" ".join(words))]:
        assert diagnosis is None or str(diagnosis).replace("\n", "").isprintable()
        assert diagnosis is None or json.dumps(diagnosis.to_dict())


@given(st.sampled_from(SAMPLES), st.data())
def test_a_cut_off_or_repeated_message_never_raises(sample, data):
    start, stop = sorted(data.draw(st.integers(0, len(sample))) for _ in range(2))
    text = sample[:start] + sample[start:stop] * data.draw(st.sampled_from([0, 2, 300])) + sample[stop:]
    diagnosis = memkit.diagnose(text[: data.draw(st.integers(0, len(text)))])
    assert diagnosis is None or diagnosis.remedies


@pytest.mark.parametrize(
    "unit", ["1", " ", "[", "\\", "*", "<", "(", "\x1b]", "> ", "CUDA error ", "Limit: ", 'File "']
)
def test_a_long_run_of_one_thing_does_not_stall(unit):
    assert memkit.diagnose("\n".join([*SAMPLES[:1], unit * (300000 // len(unit)), *SAMPLES]))


def test_a_size_cut_before_its_unit_is_unknown():
    failure = memkit.diagnose(torch_oom().partition("50 GiB")[0] + "5").failure
    assert failure.requested_bytes is None


def test_control_sequences_never_reach_the_terminal(tmp_path):
    log = tmp_path / "a\x1b[2Jb.log"
    log.write_text(traceback(tensorflow_oom(), file="\x1b]0;title\x07\x9b2J\u202etrain\\u001b[2J.py"), encoding="utf-8")
    text = str(memkit.diagnose(log))
    assert text.replace("\n", "").isprintable()
    assert "train.py:41" in text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("é" + text).encode("cp1252"),
        lambda text: b"\xff\x00\x80" + text.encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_a_log_saved_in_each_ordinary_way_reads_the_same(tmp_path, save):
    (tmp_path / "job.log").write_bytes(save(LOG))
    assert answer(tmp_path / "job.log") == answer(io.BytesIO(save(LOG))) == answer(io.StringIO(LOG)) == answer(LOG)


def test_a_cut_off_gzip_is_read_as_far_as_it_goes():
    with pytest.warns(memkit.MemkitWarning, match="cut-off or damaged gzip"):
        assert answer(io.BytesIO(gzip.compress((LOG + STEPS).encode())[:-10])) == answer(LOG)


@pytest.mark.parametrize("filler", ["step 1 loss 0.5\n", "50%|#####\r", "word ", "x"])
@pytest.mark.parametrize("shift", range(-420, 30, 45))
def test_a_message_is_read_once_and_whole_wherever_a_block_ends(filler, shift):
    padding = (filler * (2 * ALWAYS_READ // len(filler)))[: ALWAYS_READ + 2 * BLOCK + shift]
    (diagnosis,) = memkit.scan(f"{padding} {torch_oom()} {padding[:BLOCK]}")
    assert diagnosis.failure == memkit.diagnose(torch_oom()).failure
    assert (diagnosis.origin.line, diagnosis.origin.mentions) == (padding.count("\n") + 1, 1)
