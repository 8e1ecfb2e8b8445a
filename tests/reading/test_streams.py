"""Logs as they are saved and packed."""

import bz2
import gzip
import importlib
import io
import lzma
import sys
import zipfile

import pytest
from messages import STEPS, tensorflow_oom, torch_oom, traceback

import memkit

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
LOG = STEPS + traceback(torch_oom())


def zipped(**members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return packed.getvalue()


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
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: zstd.compress(text.encode()),
        lambda text: zipped(a_txt=STEPS, job_log=text),
        lambda text: zipped(job_log_gz=gzip.compress(text.encode())),
    ],
)
def test_a_log_saved_in_each_ordinary_way_reads_the_same(tmp_path, save):
    (tmp_path / "job.log").write_bytes(save(LOG))
    sources = [tmp_path / "job.log", io.BytesIO(save(LOG)), io.StringIO(LOG)]
    assert [memkit.diagnose(source).failure for source in sources] == [memkit.diagnose(LOG).failure] * 3


def test_a_zip_is_a_folder_of_logs(tmp_path):
    (tmp_path / "job.zip").write_bytes(zipped(a_py=f"# {tensorflow_oom()}", b_log=LOG, c_log=LOG))
    (diagnosis,) = memkit.scan(tmp_path / "job.zip")
    assert (diagnosis.origin.file, diagnosis.origin.mentions) == (f"{tmp_path / 'job.zip'}/b.log", 2)


@pytest.mark.parametrize(("pack", "name"), [(gzip.compress, "gzip"), (lzma.compress, "xz")])
def test_a_cut_off_file_is_read_as_far_as_it_goes(pack, name):
    with pytest.warns(memkit.MemkitWarning, match=f"cut-off or damaged {name}"):
        assert memkit.diagnose(io.BytesIO(pack((LOG + STEPS).encode())[:-10])).failure == memkit.diagnose(LOG).failure


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"7z\xbc\xaf\x27\x1c" + bytes(40), "7z"),
        (zipped(job_log=LOG)[:-30], "zip"),
        (bz2.compress(LOG.encode())[:-30], "bzip2"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(LOG.encode())))), "gzip"),
    ],
)
def test_what_cannot_be_unpacked_is_refused_by_name(data, name):
    with pytest.raises(memkit.MemkitError, match=name):
        memkit.diagnose(io.BytesIO(data))
