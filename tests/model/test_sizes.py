import pytest
from hypothesis import given
from hypothesis import strategies as st

from memkit.model import Tensor, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("6GiB", 6 << 30),
        ("1.5 GB", 1_500_000_000),
        ("512mib", 512 << 20),
        ("2G", 2 << 30),
        (" 4096 ", 4096),
        ("7 bytes", 7),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["2 gorillas", "0.5", "", "-1GiB", "1,5GiB", "nan", "1e3", "GiB", "9" * 5000])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="6GiB"):
        parse_size(text)


@given(st.integers(0, 1 << 62))
def test_a_written_size_reads_back_to_three_digits(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


def test_a_tensor_has_a_size_only_with_a_type():
    sizes = [Tensor((2, 3), dtype).bytes for dtype in ("bfloat16", "bool", "complex128", "string", None)]
    assert sizes == [12, 6, 96, None, None]
    assert Tensor((), "float32").bytes == 4
