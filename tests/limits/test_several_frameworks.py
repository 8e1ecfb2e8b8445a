"""One budget for the frameworks of a process."""

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.tensorflow]

CONTEXT = 0.4
STEPS = {
    "limit": "memkit.limit(0.5)",
    "torch": 'load("torch")',
    "tf": 'load("tensorflow")',
    "use-torch": 'allocate("torch", 0.001)',
    "use-tf": 'allocate("tensorflow", 0.001)',
}


@pytest.mark.parametrize(
    ("order", "first"),
    [
        pytest.param("limit torch tf use-tf", "torch", marks=pytest.mark.cold),
        pytest.param("use-torch limit tf use-tf", "tensorflow", marks=pytest.mark.cold),
        ("tf torch limit use-torch use-tf", "torch"),
        ("tf torch limit use-torch use-tf", "tensorflow"),
    ],
)
def test_each_gets_half_in_any_order(gpu, order, first):
    result = gpu.run(f"""
        with warned() as warnings:
            {"; ".join(STEPS[step] for step in order.split())}
            tell(filled=[fill(name) for name in sorted(["torch", "tensorflow"], key=lambda name: name != {first!r})])
        tell(held=held(), warnings=warnings)
    """)
    assert result["filled"] == pytest.approx([1.9, 1.9], abs=0.16)
    assert result["held"] < 4 + CONTEXT
    assert ["shares=" in text for text in result["warnings"]] == [True]


def test_torch_alone_gets_everything_and_tensorflow_what_is_left(gpu):
    result = gpu.run("""
        memkit.limit(0.5)
        tf = load("tensorflow")
        with warned() as warnings:
            tell(torch=fill("torch"))
            tell(device=tf.ones([2]).device, held=held())
        tell(warnings=warnings)
    """)
    assert result["torch"] == pytest.approx(4, abs=0.13)
    assert result["held"] < 4 + CONTEXT
    assert "CPU" in result["device"]
    assert ["stays off the GPU" in text for text in result["warnings"]] == [True]


def test_tensorflow_takes_less_than_half_if_torch_holds_more(gpu):
    result = gpu.run("""
        memkit.limit(0.5)
        kept = allocate("torch", 3)
        allocate("torch", 0.9)  # cached, so it counts as left
        tell(filled=[fill("tensorflow"), fill("torch")], held=held())
    """)
    assert result["filled"] == pytest.approx([0.9, 0], abs=0.16)
    assert result["held"] < 4 + CONTEXT


@pytest.mark.parametrize("order", [("torch", "tensorflow"), ("tensorflow", "torch")])
def test_shares_override_the_split_without_a_warning(gpu, order):
    result = gpu.run(f"""
        with warned() as warnings:
            memkit.limit(0.5, shares={{"torch": 3, "tensorflow": 1}})
            tell(**{{name: fill(name) for name in {order}}})
        tell(held=held(), warnings=warnings)
    """)
    assert (result["torch"], result["tensorflow"]) == pytest.approx((3, 0.9), abs=0.16)
    assert result["held"] < 4 + CONTEXT
    assert result["warnings"] == []


@pytest.mark.cold
def test_a_late_arrival_gets_what_is_not_yet_held(gpu):
    result = gpu.run("""
        memkit.limit(0.5)
        kept = allocate("tensorflow", 1)
        with warned() as warnings:
            tell(torch=fill("torch"), held=held())
        tell(warnings=warnings)
    """)
    assert 2.7 <= result["torch"] <= 3
    assert result["held"] < 4 + CONTEXT
    assert ["may pass the budget" in text and "shares=" in text for text in result["warnings"]] == [True]


def test_torch_starved_by_tensorflow_is_diagnosed(gpu):
    result = gpu.run("""
        allocate("tensorflow", 0.0001)
        tell(diagnosis=failure_of(allocate, "torch", 3), usage=memkit.usage())
    """)
    assert (result["diagnosis"]["cause"], result["diagnosis"]["confidence"]) == ("other_framework", "measured")
    assert "tensorflow" in result["diagnosis"]["summary"]
    assert result["usage"]["devices"][0]["allocators"]["tensorflow"]["reserved_is_inferred"]
