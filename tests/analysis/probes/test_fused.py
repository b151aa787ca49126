import os
import sys
from types import SimpleNamespace

import pytest
import torch
from planted import eager_attention
from support import run_python

from hrope_hf.analysis import mean_attention
from hrope_hf.analysis.probes import fused

TOKENS = torch.randint(330, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(fused, "VERDICTS", {})


@pytest.fixture
def launches(monkeypatch):
    """Puts the fused probe on the CPU, with torch in its kernel's place. Set `fault` to spoil that."""
    seen = SimpleNamespace(lengths=[], fault=lambda weights: weights)

    class Kernel:
        def __getitem__(self, grid):
            return self

        def __call__(self, query, key, log_sums, total, length, scaling, heads, groups, *sizes, **options):
            seen.lengths.append(length)
            logits = torch.einsum("bihd,bjhd->bhij", query, key.repeat_interleave(heads // groups, 2))
            total += seen.fault((logits * scaling - log_sums[..., None]).exp().sum(1).tril())

    monkeypatch.setattr(fused, "DEVICES", ("cpu",))
    monkeypatch.setitem(sys.modules, f"{fused.__package__}.tiles", SimpleNamespace(add_attention=Kernel()))
    return seen


def assert_equals_eager(model):
    inputs = {"input_ids": TOKENS.to(model.device)}
    expected = eager_attention(model, **inputs).float().mean((0, 2))
    rounding = 1e-4 if model.dtype == torch.float32 else 0.05
    torch.testing.assert_close(mean_attention(model, **inputs), expected, atol=rounding / 2, rtol=rounding)


def test_it_checks_itself_once_and_is_then_used(stock, launches):
    for _ in range(2):
        assert_equals_eager(stock("llama"))
    assert launches.lengths == [fused.TRIAL_TOKENS, *[150] * 6]


def test_masks_and_caps_are_left_to_the_general_probe(stock, launches):
    assert_equals_eager(stock("mistral", sliding_window=40))
    assert_equals_eager(stock("gemma2", attn_logit_softcapping=2.0))
    mean_attention(stock("llama"), input_ids=TOKENS, attention_mask=(torch.arange(150) > 9).expand(2, -1))
    assert not launches.lengths


@pytest.mark.parametrize("fault", ["wrong", "fails", "fails later", "missing"])
def test_it_falls_back_on_a_mismatch_or_a_failure(stock, launches, monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setitem(sys.modules, f"{fused.__package__}.tiles", None)
    launches.fault = {
        "wrong": lambda weights: weights * 1.001,
        "fails later": lambda weights: weights if len(launches.lengths) < 3 else 1 / 0,
    }.get(fault, lambda weights: 1 / 0)
    with pytest.warns(UserWarning, match="fused probe is off") as warned:
        for _ in range(2):
            assert_equals_eager(stock("llama"))
    assert len(warned) == 1 and [*fused.VERDICTS.values()] == [False]


def check_the_kernel(stock, device, dtypes):
    for dtype in dtypes:
        assert_equals_eager(stock("llama", initializer_range=0.1).to(device, dtype))
        assert_equals_eager(
            stock(
                "llama", initializer_range=0.1, head_dim=24, num_attention_heads=4, num_key_value_heads=2
            ).to(device, dtype)
        )
    assert [*fused.VERDICTS.values()] == [True] * 2 * len(dtypes)


@pytest.mark.gpu
def test_the_kernel_on_a_gpu(stock):
    check_the_kernel(stock, "cuda", [*fused.TILES])


@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter(stock, monkeypatch, request):
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        # Triton reads this as it is imported.
        arguments = ["-m", "pytest", "-m", "slow", f"{__file__}::{request.node.name}"]
        assert "1 passed" in run_python(*arguments, env={"TRITON_INTERPRET": "1"})
        return
    monkeypatch.setattr(fused, "DEVICES", ("cpu",))
    # NumPy, which the interpreter computes with, has no bfloat16.
    check_the_kernel(stock, "cpu", [torch.float32, torch.float16])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_the_kernel_compiles_for_an_h100(dtype, name):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from hrope_hf.analysis.probes.tiles import add_attention

    sizes = {"heads": 32, "groups": 8, "dim": 128, "width": 128, "tile": fused.TILES[dtype]}
    types = [f"*{name}", f"*{name}", "*fp32", "*fp32", "i32", "fp32", *["constexpr"] * len(sizes)]
    source = triton.compiler.ASTSource(
        add_attention, dict(zip(add_attention.arg_names, types, strict=True)), sizes
    )
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8, "num_stages": 2})
    assert kernel.asm["cubin"] and kernel.metadata.shared <= 227 * 1024
