import gc
import pickle
import re
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from operands import exact, int4, integers

import skinnygemm as sg


@pytest.mark.parametrize("element", ["int4", "int8"])
@pytest.mark.parametrize("scaling", ["tensor", "channel", "g32", "g100"])
@pytest.mark.parametrize("asym", ["", "-asym"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantize_moves_no_value_by_more_than_half_a_step(element, scaling, asym, dtype):
    array = (np.random.default_rng(0).standard_normal((21, 250)) + 0.5).astype(dtype)
    array[3] = 0
    weight, values = sg.quantize(array, f"{element}-{scaling}{asym}"), array.astype("f8")
    size, half = weight.format.group_size or 250, 2 ** (weight.format.bits - 1)
    error = np.abs(weight.dequantize() - values)
    for first in range(0, 250, size):
        group, axis = values[:, first : first + size], None if scaling == "tensor" else 1
        low, high = group.min(axis, initial=0, keepdims=True), group.max(axis, initial=0, keepdims=True)
        step = (high - low) / (2 * half - 1) if asym else np.maximum(high / (half - 1), -low / half)
        # The scale is rounded up to its type, and the value to f32.
        assert (error[:, first : first + size] <= step / 2 * (1 + float(ml_dtypes.finfo(dtype).eps)) + 1e-6).all()
    assert not weight.dequantize()[3].any()


def test_the_format_is_complete_and_parses_back():
    for dtype, given, canonical in [
        (torch.bfloat16, "int4", "int4-g128-sbf16"),
        (torch.float64, "INT8-asym", "int8-channel-asym-sf32"),
        (torch.float32, "int4-g32-sf16", "int4-g32-sf16"),
        (torch.float32, "bf16", "bf16"),
    ]:
        format = sg.quantize(torch.ones(2, 3, dtype=dtype), given).format
        assert str(format) == canonical
        assert {
            sg.Format(canonical),
            pickle.loads(pickle.dumps(format)),
            sg.quantize(torch.ones(1, 1), format).format,
        } == {format}
    format = sg.Format("int4-g32-asym-sf16")
    described = (format.element, format.bits, format.scaling, format.group_size, format.asymmetric, format.scale_dtype)
    assert described == ("int4", 4, "g32", 32, True, "f16")


def test_from_codes_keeps_every_value(device):
    codes, zeros = torch.randint(0, 16, (19, 70), device=device), torch.randint(0, 16, (19, 3), device=device)
    scales = torch.randn(19, 3, device=device).half()
    wide_scales, wide_zeros = (it.repeat_interleave(32, dim=1)[:, :70].float() for it in (scales, zeros))
    for weight, expected in [
        (sg.Weight.from_codes(codes - 8, "int4-g32", scales), (codes - 8) * wide_scales),
        (sg.Weight.from_codes(codes.byte(), "int4-g32", scales, zeros=zeros), (codes - wide_zeros) * wide_scales),
        (sg.Weight.from_codes(codes - 8, "int4-g32", scales, zeros=zeros - 8), (codes - wide_zeros) * wide_scales),
        (sg.Weight.from_codes(codes * 17 - 128, "int8", scales[:, 0]), (codes * 17 - 128) * scales[:, :1].float()),
        (sg.Weight.from_codes(codes, "int8-tensor", scales[0, 0], zeros=200), (codes - 200) * scales[0, 0].float()),
    ]:
        assert (weight.shape, weight.format.scale_dtype, weight.device) == ((19, 70), "f16", str(codes.device))
        np.testing.assert_array_equal(weight.dequantize(), expected.cpu().numpy())
        np.testing.assert_array_equal(weight.to("cpu").to(codes.device).dequantize(), expected.cpu().numpy())


@pytest.mark.parametrize("shape", [(4096, 4096), (1280, 8192)])
def test_a_weight_is_hardly_larger_than_its_codes_and_scales(device, shape):
    array = torch.randn(shape).bfloat16().to(device)
    for name, bits in [
        ("int4", 4 + 16 / 128),
        ("int4-g32", 4 + 16 / 32),
        ("int4-asym", 4 + 16 / 128),
        ("int8", 8),
        ("bf16", 16),
    ]:
        assert 1 <= sg.quantize(array, name).nbytes / (array.numel() * bits / 8) <= 1.05


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
@pytest.mark.parametrize("name", ["int4", "int8-tensor-asym", "f16"])
def test_empty_weights(shape, name):
    weight = sg.quantize(np.ones(shape, "f4"), name)
    assert weight.dequantize().shape == shape
    np.testing.assert_array_equal(sg.linear(np.ones((2, shape[1]), "f4"), weight), np.zeros((2, shape[0])))


ONES, CODES, SCALES = np.ones((2, 4), "f4"), np.ones((2, 4), "i1"), np.ones((2, 1), "f4")


def test_a_weight_lives_in_the_callers_memory(device):
    (weight, values), x = int4(48, 256), integers(3, 256, device=device)
    memory = torch.empty(weight.nbytes_on(device), dtype=torch.uint8, device=device)
    for wrong, cause in [(memory[1:], "but on"), (memory.view(torch.int8), "must be u8"), (memory[None], "one contig")]:
        with pytest.raises(sg.Error, match=cause):
            weight.pack_into(wrong)
    lent, alive = weight.pack_into(memory), weakref.ref(memory.untyped_storage())
    del memory, wrong
    assert lent.device.startswith(device) and torch.equal(sg.linear(x, lent), exact(x, values.to(device)))
    assert pickle.loads(pickle.dumps(lent)).to_bytes() == weight.to_bytes()
    alive().fill_(0)
    assert not sg.linear(x, lent).any()
    alive().resize_(0)
    for use in (lambda: sg.linear(x, lent), lent.dequantize, lent.to_bytes, lambda: sg.Weight.concat([lent])):
        with pytest.raises(sg.ArgumentError):
            use()


def test_numpy_can_hold_a_weight():
    weight, values = int4(48, 256)
    memory = np.empty(weight.nbytes_on("cpu"), np.uint8)
    lent, alive = weight.pack_into(memory), weakref.ref(memory)
    memory.flags.writeable = False
    with pytest.raises(sg.Error, match=r"read-only|writ"):
        weight.pack_into(memory)
    del memory
    assert np.array_equal(lent.dequantize(), values.float()) and alive() is not None
    del lent
    gc.collect()
    assert alive() is None


REFUSALS = [
    (lambda: sg.quantize(ONES, "int7"), ValueError, 'quantize: unknown format "int7": it must start with one of'),
    (lambda: sg.quantize(ONES, 4), TypeError, "format is of type int"),
    (lambda: sg.quantize(ONES[0], "int4"), ValueError, "two dimensions"),
    (lambda: sg.quantize(CODES, "int4"), TypeError, "must hold floats"),
    (lambda: sg.quantize(ONES * [1, 1, np.nan, 1], "int4"), ValueError, "array[0, 2] is NaN"),
    (lambda: sg.quantize(ONES * 1e6, "f16"), ValueError, "array[0, 0] is 1e6, beyond the range of f16"),
    (lambda: sg.quantize(ONES * 1e9, "int4-sf16"), ValueError, "a scale or an offset beyond the range of f16"),
    (lambda: sg.Weight.from_codes(CODES * 8, "int4", SCALES), ValueError, "codes[0, 0] is 8, outside -8 to 7"),
    (
        lambda: sg.Weight.from_codes(CODES, "int4", SCALES, zeros=[16, 0]),
        ValueError,
        "zeros[0, 0] is 16, outside 0 to 15",
    ),
    (lambda: sg.Weight.from_codes(-CODES, "int4", SCALES, zeros=[8, 0]), ValueError, "all signed or all unsigned"),
    (lambda: sg.Weight.from_codes(CODES, "int4", SCALES, zeros=SCALES), TypeError, "zeros are f32"),
    (lambda: sg.Weight.from_codes(CODES, "int4-asym", SCALES), ValueError, "needs zeros"),
    (lambda: sg.Weight.from_codes(CODES, "int4-g2", SCALES), ValueError, "scales have shape [2, 1]"),
    (lambda: sg.Weight.from_codes(CODES, "int4", SCALES * np.inf), ValueError, "scales must be finite"),
    (lambda: sg.Weight.from_codes(CODES, "int4-tensor", 0.1), ValueError, "f32 cannot hold exactly"),
    (lambda: sg.Weight.from_codes(ONES, "int4", SCALES), TypeError, "needs integers"),
    (lambda: sg.Weight.from_codes(CODES, "bf16", SCALES), ValueError, "use quantize"),
]


@pytest.mark.parametrize(("make", "kind", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_bad_input_is_named(make, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        make()
    assert isinstance(caught.value, sg.Error)
