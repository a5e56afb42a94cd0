"""The experts of a checkpoint, as stacks and as layers that `experts` runs."""

import functools
import struct

import numpy as np
import pytest
import torch
import writers
from checkpoints import FIXTURES, gptq_settings, refused, write
from safetensors.torch import load_file

import skinnygemm as sg

HIDDEN, INNER = 96, 64
SHAPES = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
USUAL = ("gate_proj", "up_proj", "down_proj")
LAYER = "mlp.experts"


def dense(weight):
    return {"weight": weight.bfloat16()}, weight.bfloat16().double()


def act_order(weight):
    """Each matrix has an order of its own."""
    return writers.gptq(weight, shuffle=int(torch.randint(1000, ())))


def grouped_by(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


GPTQ = gptq_settings(group_size=32)
TWO_WIDTHS = GPTQ | {"dynamic": {r".*\.1\.": {"bits": 8}}}
GPTQ8 = functools.partial(writers.gptq, bits=8)
DIALECTS = {
    "dense": (dense, None),
    "gptq": (writers.gptq, GPTQ),
    "act-order": (act_order, GPTQ | {"desc_act": True}),
    "awq": (writers.awq, {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "compressed": (writers.compressed, grouped_by(num_bits=4, group_size=32, symmetric=False)),
    "nvfp4": (writers.nvfp4, grouped_by(num_bits=4, type="float", group_size=16, strategy="tensor_group")),
    "fp8": (writers.fp8, {"quant_method": "fp8"}),
    "fp8-blocks": (
        functools.partial(writers.fp8, rows=32, columns=32),
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
    ),
}


def numbered(coders, roles=USUAL):
    """`coders` has a writer for each expert, or one for each of its matrices. Also gives gate_up and down."""
    tensors, matrices = {}, []
    for expert, own in enumerate(coders):
        for role, shape, coder in zip(roles, SHAPES, own if isinstance(own, list) else [own] * 3, strict=True):
            parts, values = coder(torch.randn(shape) / 8)
            tensors |= {f"{LAYER}.{expert}.{role}.{name}": part for name, part in parts.items()}
            matrices.append(values.float().numpy())
    gate, up, down = (np.stack(matrices[i::3]) for i in range(3))
    return tensors, np.concatenate([gate, up], 1), down


def assert_runs(layer, gate_up, down):
    """Adds up the layer's groups as docs/checkpoints.md does."""
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((5, HIDDEN), "f4"), rng.random((5, 2), "f4")
    ids, y = np.arange(10).reshape(5, 2) % len(down), None
    for group in layer.groups():
        stacks = group.gate_up.weight(), group.down.weight()
        y = sg.experts(x, *stacks, ids, weights, expert_map=group.down.expert_map, residual=y)
    gate, up = np.split(np.einsum("tjnk,tk->tjn", gate_up[ids].astype("f8"), x), 2, -1)
    expected = np.einsum("tj,tjhi,tji->th", weights, down[ids], gate / (1 + np.exp(-gate)) * up)
    np.testing.assert_allclose(y, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_numbered_experts_become_two_stacks(tmp_path, dialect, device):
    coder, settings = DIALECTS[dialect]
    tensors, gate_up, down = numbered([coder] * 3)
    checkpoint = sg.load(write(tmp_path, tensors, settings))
    assert list(checkpoint) == [f"{LAYER}.{i}.{role}" for i in range(3) for role in sorted(USUAL)]
    assert list(checkpoint.stacks) == [f"{LAYER}.{role}" for role in sorted(USUAL)]
    [layer] = checkpoint.expert_layers.values()
    assert (layer.name, layer.is_gated, layer.gate_up.name) == (LAYER, True, f"{LAYER}.gate_up_proj")
    assert layer.gate_up.layers[2] == [f"{LAYER}.2.gate_proj", f"{LAYER}.2.up_proj"]
    for stack, values in [(layer.gate_up, gate_up), (layer.down, down)]:
        assert stack.shape == values.shape and stack.bias() is None and len(stack.groups()) == 1
        np.testing.assert_array_equal(stack.weight(device).dequantize(), values)
        # In gate_up, the first lies in the gate, the second in both parts and the third in up.
        for rows, columns in [(slice(0, 32), slice(32, 64)), (slice(40, 90), slice(5, 50)), (slice(64, 96), None)]:
            part = stack.select([2, 0]).weight(device, rows=rows, columns=columns)
            np.testing.assert_array_equal(part.dequantize(), values[[2, 0], rows, columns or slice(None)])
    assert_runs(layer, gate_up, down)


@pytest.mark.parametrize("roles", [["w1", "w3", "w2"], ["fc1", "fc3", "fc2"], [f"{role}.MatMul" for role in USUAL]])
def test_other_names_of_gate_up_and_down(roles):
    tensors, gate_up, down = numbered([dense] * 11, roles)
    layer = sg.from_tensors(tensors).expert_layers[LAYER]
    np.testing.assert_array_equal(layer.gate_up.weight().dequantize(), gate_up)
    np.testing.assert_array_equal(layer.down.weight().dequantize(), down)


def test_experts_whose_formats_differ_run_in_groups(tmp_path):
    only_down = [writers.gptq, writers.gptq, GPTQ8]
    tensors, gate_up, down = numbered([writers.gptq, GPTQ8, dense, writers.gptq, only_down, GPTQ8])
    layer = sg.load(write(tmp_path, tensors, TWO_WIDTHS)).expert_layers[LAYER]
    assert [group.down.indices for group in layer.groups()] == [[0, 3], [1, 5], [2], [4]]
    assert [group.indices for group in layer.gate_up.groups()] == [[0, 3, 4], [1, 5], [2]]
    assert layer.groups()[1].gate_up.expert_map.tolist() == [-1, 0, -1, -1, -1, 1]
    assert_runs(layer, gate_up, down)
    with pytest.raises(sg.CheckpointError, match=r"down_proj.*expert 0 is int4.*expert 1 is int8.*each of its groups"):
        layer.down.weight()


def test_a_gate_and_an_up_projection_of_two_widths_are_kept_in_f32(tmp_path):
    tensors, gate_up, down = numbered([[writers.gptq, GPTQ8, writers.gptq]] * 2)
    layer = sg.load(write(tmp_path, tensors, TWO_WIDTHS)).expert_layers[LAYER]
    with pytest.warns(sg.CheckpointWarning, match="int4.* and int8.*kept in f32"):
        np.testing.assert_array_equal(layer.gate_up.weight().dequantize(), gate_up)
        assert_runs(layer, gate_up, down)


def test_a_part_keeps_zero_points_that_say_nothing_in_one_expert():
    tensors, _, down = numbered([writers.gptq] * 2)
    # Version 1 of GPTQ stores the middle code as 7. This word has the first eight rows.
    tensors[f"{LAYER}.1.down_proj.qzeros"][:, 0] = 0x77777777
    checkpoint = sg.from_tensors(tensors, GPTQ)
    part = checkpoint.stacks[f"{LAYER}.down_proj"].weight(rows=slice(0, 8))
    np.testing.assert_array_equal(part.dequantize(), [down[0, :8], checkpoint[f"{LAYER}.1.down_proj"].dequantize()[:8]])


def test_an_expert_whose_gate_and_up_have_the_same_scale_stays_in_the_stack():
    def same_scale(weight):
        weight[0, 0] = 2
        return writers.fp8(weight)

    tensors, gate_up, _ = numbered([same_scale, writers.fp8])
    layer = sg.from_tensors(tensors, {"quant_method": "fp8"}).expert_layers[LAYER]
    np.testing.assert_array_equal(layer.gate_up.weight().dequantize(), gate_up)


@pytest.mark.parametrize(
    ("names", "transposed"),
    [
        (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"), False),
        (("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"), True),
        (("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"), False),
    ],
)
def test_a_tensor_of_three_dimensions_is_a_stack(names, transposed):
    stacks = torch.randn(3, 2 * INNER, HIDDEN), torch.randn(3, HIDDEN, INNER)
    checkpoint = sg.from_tensors({name: it.mT if transposed else it for name, it in zip(names, stacks, strict=True)})
    [layer] = checkpoint.expert_layers.values()
    for stack, name, values in zip([layer.gate_up, layer.down], names, stacks, strict=True):
        assert stack.name == name.removesuffix(".weight") and stack.name in checkpoint.stacks
        np.testing.assert_array_equal(stack.weight(columns=slice(3, 9)).dequantize(), values[..., 3:9])
        np.testing.assert_array_equal(checkpoint[f"{stack.name}.1"].dequantize(), values[1])
    assert_runs(layer, *(it.numpy() for it in stacks))


def test_only_joined_stacks_of_gpt_oss_are_interleaved():
    joined = {"m.experts.gate_up_proj": torch.ones(3, 32, 16), "m.experts.down_proj": torch.ones(3, 8, 32)}
    apart = {f"m.experts.0.{name}_proj.weight": torch.ones(8, 8) for name in ["gate", "up", "down"]}
    for tensors, kind, expected in [
        (joined, "gpt_oss", True),
        (joined, "llama4_text", False),
        (apart, "gpt_oss", False),
    ]:
        layer = sg.from_tensors(tensors, {"model_type": kind}).expert_layers["m.experts"]
        assert layer.is_gated and layer.is_interleaved is expected


def test_mxfp4_blocks_and_their_biases():
    checkpoint, expected = sg.load(FIXTURES / "mxfp4"), load_file(FIXTURES / "mxfp4" / "expected.safetensors")
    [stack] = checkpoint.stacks.values()
    names = [name for [name] in stack.layers]
    assert names == list(checkpoint) and stack.weight().format == checkpoint[names[0]].format
    np.testing.assert_array_equal(stack.weight().dequantize(), [expected[name].float() for name in names])
    assert stack.bias().dtype == checkpoint.bias(names[0]).dtype
    np.testing.assert_array_equal(stack.bias(), [checkpoint.bias(name) for name in names])


def test_an_expert_without_a_bias_gets_zeros():
    tensors, _, _ = numbered([dense] * 2)
    tensors[f"{LAYER}.0.up_proj.bias"] = torch.full([INNER], 2.0, dtype=torch.float16)
    tensors[f"{LAYER}.1.gate_proj.bias"] = torch.full([INNER], 3.0, dtype=torch.bfloat16)
    layer = sg.from_tensors(tensors).expert_layers[LAYER]
    assert layer.gate_up.bias().dtype == np.float32 and layer.down.bias() is None
    np.testing.assert_array_equal(layer.select([1, 0]).gate_up.bias(), np.repeat([[3, 0], [0, 2]], INNER, 1))


def q8_0_file(path, tensors, top_k):
    """A GGUF file of these int8 arrays, with scales of 1."""

    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 1) + text("llama.expert_used_count")
    header, data = header + struct.pack("<II", 4, top_k), b""
    for name, codes in tensors.items():
        header += text(f"{name}.weight") + struct.pack(
            f"<I{codes.ndim}QIQ", codes.ndim, *codes.shape[::-1], 8, len(data)
        )
        data += b"".join(np.float16(1).tobytes() + block.tobytes() for block in codes.reshape(-1, 32))
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


@pytest.mark.parametrize("is_stacked", [True, False])
def test_gguf(tmp_path, is_stacked):
    rng = np.random.default_rng(0)
    codes = {role: rng.integers(-9, 9, (3, *it), "i1") for role, it in zip(["gate", "up", "down"], SHAPES, strict=True)}
    stacked = {f"blk.0.ffn_{role}_exps": it for role, it in codes.items()}
    apart = {f"blk.0.ffn_{role}.{i}": it[i] for role, it in codes.items() for i in range(3)}
    checkpoint = sg.load(q8_0_file(tmp_path / "model.gguf", stacked if is_stacked else apart, top_k=2))
    assert (list(checkpoint.expert_layers), len(checkpoint), checkpoint.top_k) == (["blk.0"], 9, 2)
    layer = checkpoint.expert_layers["blk.0"]
    assert layer.gate_up.weight().format == sg.Format("q8_0")
    assert_runs(layer, np.concatenate([codes["gate"], codes["up"]], 1), codes["down"])


def test_a_saved_stack(tmp_path):
    shapes = {"gate_up_proj": (3, 2 * INNER, HIDDEN), "down_proj": (3, HIDDEN, INNER)}
    gate_up, down = (sg.quantize(torch.randn(shape), "int4-g32") for shape in shapes.values())
    saved = [np.frombuffer(bytearray(stack.to_bytes()), "u1") for stack in (gate_up, down)]
    tensors = {f"{LAYER}.{name}.skinnygemm.weight": it for name, it in zip(shapes, saved, strict=True)}
    tensors[f"{LAYER}.down_proj_bias"] = bias = torch.randn(3, HIDDEN)
    for checkpoint in [sg.load(write(tmp_path, tensors)), sg.from_tensors(tensors)]:
        layer = checkpoint.expert_layers[LAYER]
        assert (layer.gate_up.weight().to_bytes(), layer.down.weight().to_bytes()) == tuple(map(bytes, saved))
        assert checkpoint[f"{LAYER}.down_proj.2"].to_bytes() == down[2].to_bytes()
        np.testing.assert_array_equal(layer.down.bias(), bias)
    refused(write(tmp_path / "cut", {"a.skinnygemm.weight": saved[0][:-1]}), "a.skinnygemm.weight", "cut short")


def test_experts_that_were_saved_one_by_one():
    experts = [sg.quantize(torch.randn(SHAPES[0]), "int4-g32") for _ in range(2)]
    saved = [np.frombuffer(bytearray(expert.to_bytes()), "u1") for expert in experts]
    checkpoint = sg.from_tensors({f"{LAYER}.up_proj.{i}.skinnygemm.weight": it for i, it in enumerate(saved)})
    assert checkpoint.stacks[f"{LAYER}.up_proj"].weight().to_bytes() == sg.Weight.stack(experts).to_bytes()


def test_which_layers_are_experts():
    square = torch.ones(4, 4)
    names = ["m.experts.2.up_proj", "m.experts.2.down_proj", "m.experts.5.up_proj", "m.experts.5.down_proj"]
    others = ["m.shared_experts.0.up_proj", "m.experts.02.up_proj", "m.experts.gate", "layers.0.up_proj", "head.0"]
    checkpoint = sg.from_tensors({f"{name}.weight": square for name in names + others})
    assert list(checkpoint.stacks) == ["m.experts.down_proj", "m.experts.up_proj"]
    layer = checkpoint.expert_layers["m.experts"]
    assert not layer.is_gated and layer.gate_up.indices == [2, 5]
    assert layer.down.expert_map.tolist() == [-1, -1, 0, -1, -1, 1]


@pytest.mark.parametrize(
    ("config", "top_k"),
    [({"num_experts_per_tok": 8}, 8), ({"text_config": {"moe_k": 6}}, 6), ({"moe_topk": [1, 2]}, None), ({}, None)],
)
def test_top_k_comes_from_the_config(config, top_k):
    assert sg.from_tensors({"a.weight": torch.ones(2, 3)}, config).top_k == top_k


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"1.up_proj": None}, r'up_proj": expert 1 is missing, which "mlp.experts.gate_proj" has'),
        ({"0.down_proj": None}, r'down_proj": expert 0 is missing'),
        ({"0.up_proj": None, "1.up_proj": None}, "have no gate_up_proj or up_proj"),
        ({"1.up_proj": torch.ones(8, HIDDEN)}, r"1.up_proj.*is \[8, 96\], but its gate .* is \[64, 96\]"),
        ({"1.down_proj": torch.ones(HIDDEN, 8)}, r"1.down_proj.*\[96, 8\], which cannot follow the \[128, 96\]"),
    ],
)
def test_stacks_that_do_not_fit_fail_only_as_a_layer(changes, cause):
    tensors = numbered([dense] * 2)[0] | {f"{LAYER}.{name}.weight": it for name, it in changes.items()}
    checkpoint = sg.from_tensors({name: it for name, it in tensors.items() if it is not None})
    assert checkpoint.stacks[f"{LAYER}.gate_proj"].weight().shape == (2, INNER, HIDDEN)
    with pytest.raises(sg.CheckpointError, match=cause):
        checkpoint.expert_layers[LAYER]


def test_a_fault_in_one_expert_names_its_tensor():
    tensors, _, _ = numbered([writers.gptq] * 2)
    tensors[f"{LAYER}.1.up_proj.scales"][0, 0] = torch.nan
    with pytest.raises(sg.CheckpointError, match=r'^"the tensors": "mlp.experts.1.up_proj.qweight": [^"]*NaN'):
        sg.from_tensors(tensors, GPTQ).expert_layers[LAYER].gate_up.weight()


def test_wrong_names_and_selections():
    checkpoint, name = sg.load(FIXTURES / "mxfp4"), "mlp.experts.gate_up_proj"
    stack = checkpoint.stacks[name]
    for call, error, cause in [
        (lambda: checkpoint[name], sg.UnknownLayerError, "is a stack of experts"),
        (lambda: checkpoint.stacks["gate_up"], sg.UnknownLayerError, f"no stack 'gate_up'.*{name}"),
        (lambda: checkpoint.expert_layers[LAYER], sg.UnknownLayerError, "no expert layer .*it has none"),
        (lambda: stack.select([]), sg.ArgumentError, "at least one"),
        (lambda: stack.select([0, 0]), sg.ArgumentError, "expert 0 twice"),
        (lambda: stack.select([-1]), sg.ArgumentError, "no expert -1 among 3"),
        (lambda: stack.select(1), sg.ArgumentTypeError, "must be integers"),
        (lambda: stack.weight(rows=slice(0, 10**6)), sg.ArgumentError, "rows is slice"),
    ]:
        with pytest.raises(error, match=cause):
            call()
