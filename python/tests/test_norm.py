import numpy as np
import pytest
import torch
from operands import int4

import skinnygemm as sg


def normalized(x, gain, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), gain.shape, gain.double(), eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [1, 5, 70])
def test_x_is_normalized_and_rounded_once(device, dtype, m):
    torch.manual_seed(m)
    # The squares of these are past the range of f16.
    x, gain = (torch.randn(m, 264, device=device) * 3000).to(dtype), torch.randn(264, device=device)
    y = sg.linear(x, torch.eye(264, dtype=dtype, device=device), rms_norm=gain, out_dtype="f32")
    assert torch.equal(y, y.to(dtype).float())
    info = torch.finfo(dtype)
    torch.testing.assert_close(y.double(), normalized(x, gain), rtol=info.eps / 2 + 1e-6, atol=info.tiny * info.eps)


def test_eps_counts_and_keeps_a_row_of_zeros_finite():
    x, weight, gain = np.float32([[3, -3], [0, 0]]), np.ones((1, 2), np.float32), np.float16([8, 4])
    assert sg.linear(x, weight, rms_norm=gain, eps=7).tolist() == [[3], [0]]
    assert sg.linear(x * 0, weight, rms_norm=gain).tolist() == [[0], [0]]


@pytest.mark.parametrize("quantize_x", [None, "int8", "fp8-g128"])
def test_a_row_has_the_same_bits_in_any_batch(device, quantize_x):
    torch.manual_seed(0)
    x, gain = torch.randn(200, 512, device=device).bfloat16(), torch.randn(512, device=device).bfloat16()
    weight, options = int4(64, 512, device)[0], {"quantize_x": quantize_x, "batch_invariant": True, "out_dtype": "f32"}
    whole = sg.linear(x, weight, rms_norm=gain, **options)
    for m in (1, 3, 16):
        assert torch.equal(sg.linear(x[7 : 7 + m], weight, rms_norm=gain, **options), whole[7 : 7 + m])


def test_the_plan_lists_a_norm_only_where_it_is_a_launch_of_its_own():
    weight, gain = sg.quantize(torch.ones(4096, 1024).bfloat16(), "int4"), torch.ones(1024).bfloat16()

    def copies(m):
        return sg.explain(sg.linear, torch.ones(m, 1024).bfloat16(), weight, rms_norm=gain, target="sm_90a").copies

    assert (copies(1), copies(512)) == ([], ["x, normalized"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rms_norm": torch.ones(7)}, r"rms_norm has shape \[7\]; it must be \[8\]"),
        ({"rms_norm": torch.ones(2, 8)}, r"it must be \[8\]"),
        ({"rms_norm": torch.ones(8, dtype=torch.int32)}, "rms_norm is i32"),
        ({"rms_norm": True}, "rms_norm"),
        ({"eps": -1e-6}, "eps is -0.000001"),
        ({"eps": float("nan")}, "eps is NaN"),
        ({"eps": "small"}, "eps"),
        ({"rms_norm": None, "eps": 1e-5}, "eps needs an rms_norm"),
        ({"x": torch.ones(2, 8, dtype=torch.int8), "out_dtype": "f32"}, "x is i8"),
    ],
)
def test_a_wrong_norm_is_refused_and_nothing_is_written(options, message):
    out = torch.full((2, 4), 7.0)
    with pytest.raises(sg.Error, match=message):
        sg.linear(
            **{"x": torch.ones(2, 8), "weight": torch.ones(4, 8), "rms_norm": torch.ones(8), "out": out} | options
        )
    assert (out == 7).all()


def test_out_may_not_overlap_the_gain():
    out = torch.ones(1, 8)
    with pytest.raises(sg.ArgumentError, match="out overlaps rms_norm"):
        sg.linear(torch.ones(1, 8), torch.ones(8, 8), rms_norm=out[0], out=out)
