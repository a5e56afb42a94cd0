"""Weights beyond int4 and int8, and activations of one byte."""

import ml_dtypes
import numpy as np
import pytest
import torch
from operands import exact, integers

import skinnygemm as sg

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("int2-asym", 0.55),
        ("int3-g32", 0.25),
        ("int4-g32-of16", 0.09),
        ("int5", 0.06),
        ("int6-g16-global", 0.025),
        ("fp8", 0.03),
        ("e4m3fnuz-b128", 0.03),
        ("e5m2-tensor", 0.06),
        ("mxfp4", 0.13),
        ("nvfp4", 0.11),
    ],
)
def test_quantize_is_as_close_as_its_bits_allow(device, name, error):
    dense = torch.randn(256, 1024, device=device)
    weight = sg.quantize(dense, name)
    values = torch.from_numpy(weight.dequantize()).to(device)
    assert error / 2 < (values - dense).norm() / dense.norm() < error
    assert sg.Format(str(weight.format)) == weight.format
    torch.testing.assert_close(sg.linear(dense[:3], weight), dense[:3] @ values.T, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("name", "bits"), [("int5", 5.125), ("int6", 6.125), ("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_codes_take_their_own_bits(device, name, bits):
    weight = sg.quantize(torch.zeros(1024, 4096, dtype=torch.bfloat16, device=device), name)
    assert bits <= weight.nbytes * 8 / (1024 * 4096) < bits * 1.01


def test_nvfp4_does_not_overflow_f16_before_its_scales(device):
    scales = np.full((1, 8), 448, ml_dtypes.float8_e4m3fn)
    weight = sg.Weight.from_codes(np.full((1, 128), 7, np.uint8), "nvfp4", scales.view(np.uint8), global_scale=2**-12)
    assert sg.linear(torch.full((128,), 16, device=device).half(), weight.to(device)).item() == 1344


def test_act_order(device):
    codes, index = np.ones((1, 256), np.int8), np.arange(256) % 2
    weight = sg.Weight.from_codes(codes, "int4", np.float16([[1, 2]]), group_index=index).to(device)
    x = torch.eye(256, device=device)[1].half()
    assert (sg.linear(x, weight).item(), weight.format.act_order) == (2, True)
    assert weight.dequantize().tolist() == [[1, 2] * 128]
    # For a few tokens, a GPU's kernel would gather x itself.
    many = x.repeat(64, 1)
    assert "order of the weight's groups" in sg.explain(sg.linear, many, weight).copies[0]
    with pytest.raises(sg.ArgumentError, match="strict forbids"):
        sg.linear(many, weight, strict=True)
    assert not sg.Weight.from_codes(codes, "int4", np.ones((1, 2)), group_index=np.sort(index)).format.act_order


def test_every_part_of_a_value(device):
    parts = {"zeros": [[1, 0]], "offsets": np.float16([[0.5, -1]]), "global_scale": 2}
    weight = sg.Weight.from_codes([[3, 0, 63, 1]], "int6-g2", np.float32([[2, 4]]), **parts).to(device)
    assert str(weight.format) == "int6-g2-asym-sf32-of16-global"
    assert weight.dequantize().tolist() == [[9, -3, 502, 6]]


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2fnuz, torch.int8])
def test_borrowed_bytes_with_scales(device, dtype):
    x, weight = integers(5, 256, device=device), integers(48, 256, device=device)
    rows, channels = 2 ** integers(5, 1, device=device).float(), 2 ** integers(48, device=device).float()
    y = sg.linear(x.to(dtype), weight.to(dtype), x_scale=rows, weight_scale=channels, out_scale=0.5)
    assert torch.equal(y, exact(x * rows / 2, weight * channels[:, None], dtype=torch.bfloat16))


def test_an_fp8_result_saturates(device):
    ones = torch.ones(2, 1024, device=device)
    assert sg.linear(ones, ones, out_dtype=FP8).float().unique().item() == 448
    assert (
        sg.linear(ones, ones, out_dtype=FP8, out_scale=torch.tensor(0.25, device=device)).float().unique().item() == 256
    )


@pytest.mark.parametrize("name", ["int8-g128", "fp8", "int8-tensor"])
def test_quantize_x_is_dynamic_quantize_and_then_linear(device, name):
    x, weight = torch.randn(3, 576, device=device).half(), sg.quantize(torch.randn(40, 576, device=device), "int4")
    codes, scales = sg.dynamic_quantize(x, name)
    y = sg.linear(x, weight, quantize_x=name)
    assert torch.equal(y, sg.linear(codes, weight, x_scale=scales, out_dtype=torch.float16))
    assert 0 < (y - sg.linear(x, weight)).float().norm() / y.float().norm() < 0.05
    # For a few tokens, a GPU's kernel would quantize x itself.
    assert sg.explain(sg.linear, x.repeat(20, 1), weight, quantize_x=name).copies[0].startswith("x, quantized to")


def test_bytes_get_the_8_bit_instructions_where_they_exist():
    def plan(dtype, name, target):
        weight = sg.quantize(torch.zeros(4096, 1024), name)
        return sg.explain(sg.linear, torch.zeros(16, 1024).to(dtype), weight, target=target)

    for dtype, name, target in [(torch.int8, "int8", "sm_80"), (torch.int8, "int4", "sm_90a"), (FP8, "int4", "sm_120")]:
        assert plan(dtype, name, target).config["bytes"] == 1
    for target, has_them in [("sm_80", False), ("sm_89", True), ("sm_90a", True)]:
        assert ("FP8 instructions" in plan(FP8, "fp8", target).precision) == has_them
    assert plan(FP8, "fp8", "sm_80").emulated and not plan(FP8, "fp8", "sm_90a").emulated


X, W, CODES = np.ones((2, 192), np.float32), np.ones((4, 192), np.float32), np.ones((2, 32), np.uint8)
ONE = np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: sg.linear(X, W, x_scale=np.ones((2, 2), np.float32)), ValueError, "96 or 128 columns"),
        (lambda: sg.linear(X, W, x_scale=np.ones((2, 2), np.float32), x_group_size=64), ValueError, "has 2 groups"),
        (lambda: sg.linear(X, W, x_scale=np.ones(2, np.float32)), ValueError, r"x_scale has shape \[2\]"),
        (lambda: sg.linear(X, W, x_scale=1, quantize_x="int8"), ValueError, "x_scale cannot be given"),
        (lambda: sg.linear(X, W, quantize_x="int4"), ValueError, "must be symmetric int8 or FP8"),
        (lambda: sg.linear(X.astype(np.int8), W, quantize_x="int8"), TypeError, "i8 already"),
        (lambda: sg.linear(X, W, weight_scale=ONE), ValueError, r"\[4\] or \[4, 1\]"),
        (lambda: sg.linear(X, sg.quantize(W, "fp8"), weight_scale=2), ValueError, "has its own scales"),
        (lambda: sg.linear(X, W, out_scale=ONE), ValueError, "must be one value"),
        (lambda: sg.linear(X, W, out_scale="2"), TypeError, "a number or an array"),
        (lambda: sg.Weight.from_codes(CODES * 127, "fp8", ONE), ValueError, r"NaN \(0x7f\)"),
        (lambda: sg.Weight.from_codes(CODES * 34, "mxfp4", ONE), ValueError, "unpack the codes"),
        (lambda: sg.Weight.from_codes(CODES, "mxfp4", ONE * 3), ValueError, "e8m0 cannot hold"),
        (lambda: sg.Weight.from_codes(CODES.view(ml_dtypes.float8_e4m3fnuz), "fp8", ONE), TypeError, "needs e4m3fn"),
        (lambda: sg.Weight.from_codes(CODES, "fp8", ONE, zeros=[[0], [0]]), ValueError, "no zero points"),
        (lambda: sg.Weight.from_codes(CODES, "int4", ONE, group_index=[0] * 31 + [1]), ValueError, r"index\[31\] is 1"),
        (lambda: sg.Weight.from_codes(CODES, "int4", ONE, global_scale=np.inf), ValueError, "must be finite"),
        (lambda: sg.quantize(W, "int4-actorder"), ValueError, "needs an index"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, sg.Error)


@pytest.mark.parametrize("format", [None, "int8-tensor", "int8-g128"])
def test_a_batch_whose_copies_pass_the_scratch_memory_runs_in_pieces(device, format):
    k, leading = 1 << 16, (2, 530) if format == "int8-tensor" else (3, 260)
    codes, order = torch.randint(-1, 2, (8, k), dtype=torch.int8), torch.randperm(k)
    weight = sg.Weight.from_codes(codes, "int4", torch.ones(8, k // 128), group_index=order // 128).to(device)
    x = torch.randint(-3, 4, (*leading, k), dtype=torch.int8).to(device, torch.bfloat16)
    # Every scale is then 1, but with one scale only if it is taken from the last piece too.
    (x[-1, -1, :1] if format == "int8-tensor" else x[..., ::128]).fill_(127)
    bias, residual = torch.randint(9, (leading[0], 1, 8)).float(), torch.randint(9, (leading[1], 8)).float()
    y = sg.linear(x, weight, bias.to(device), residual=residual.to(device), quantize_x=format, out_dtype="f32")
    assert torch.equal(y.cpu(), x.cpu().float() @ codes.float().T + bias + residual)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8", "int4", "int8-g32-se8m0", "int4-g32-asym-sbf16"])
@pytest.mark.parametrize("value", [3e38, -3e38, np.finfo("f4").max, np.finfo("f4").min])
def test_a_finite_value_stays_finite_at_the_end_of_the_range(format, value):
    shares = sg.quantize(np.full((1, 32), value, "f4"), format).dequantize() / np.float32(value)
    # The largest step of any of them is that of e2m1 from 6 to 4.
    assert 0.66 < shares.min() <= shares.max() < 1.14
