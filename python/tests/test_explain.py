import pytest
import torch
from operands import exact, int4, integers

import skinnygemm as sg


def test_a_plan_accounts_for_every_kernel():
    weight = integers(64, 256)
    plan = sg.explain(sg.linear, integers(1, 256), weight.T.contiguous().T)
    assert (plan.kernel, plan.source, plan.emulated, plan.copies) == ("generic", "rule", False, [])
    assert set(plan.rejected) >= {"avx2", "portable"}
    assert "128 bytes apart" in plan.rejected["portable"]
    assert plan.rejected["portable"] in str(plan)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_plans_for_a_card_that_is_not_there(target):
    weight, dense = int4(4096, 1024)

    def plan(m, weight, dtype=torch.bfloat16, **options):
        return sg.explain(sg.linear, torch.empty(m, 1024, dtype=dtype), weight, target=target, **options)

    for decode in [plan(1, weight), plan(16, weight), plan(1, dense), plan(16, dense)]:
        assert (decode.target, decode.kernel, decode.copies) == (target, "skinny", [])
        assert "rounded" not in decode.precision
        assert set(decode.rejected) == {"tile", "blas", "generic"}
    # On Hopper the two are level.
    assert plan(4096, dense).kernel in ({"blas", "tile"} if target == "sm_90a" else {"blas"})
    assert plan(4096, dense).copies == []

    prefill = plan(4096, weight)
    expected = ("tile", []) if target == "sm_90a" else ("blas", ["the weight, to bf16 panels"])
    assert (prefill.kernel, prefill.copies) == expected
    assert "each weight rounded once to bf16" in prefill.precision
    strict = plan(4096, weight, strict=True)
    assert (strict.kernel, strict.copies) == ("tile", [])
    assert "strict forbids" in strict.rejected["blas"]
    assert "x is f32" in plan(1, weight, torch.float32).rejected["skinny"]


@pytest.mark.parametrize(
    ("m", "dtype", "kernel"),
    [(1, torch.bfloat16, "avx2-integer"), (16, torch.bfloat16, "avx2-blocked"), (512, torch.int8, "avx2-integer")],
)
def test_without_vnni_a_batch_of_floats_is_not_split_into_bytes(m, dtype, kernel):
    x, (weight, _) = torch.empty(m, 256, dtype=dtype), int4(64, 256)
    assert sg.explain(sg.linear, x, weight, target="avx2").kernel == kernel


def test_a_candidate_can_be_asked_for(device):
    x, (weight, values) = integers(3, 256, device=device), int4(40, 256, device)
    candidates = sg.explain(sg.linear, x, weight).candidates
    assert len(candidates) >= 2
    for candidate in [candidates[0], candidates[len(candidates) // 2], candidates[-1]]:
        plan = sg.explain(sg.linear, x, weight, kernel=candidate)
        assert (plan.source, plan.candidates) == ("caller", [candidate])
        assert all(f"{name}={value}" in candidate for name, value in plan.config.items())
        assert torch.equal(sg.linear(x, weight, kernel=candidate), exact(x, values))


def test_explain_checks_as_the_call_does():
    with pytest.raises(sg.ArgumentError, match="K = 3"):
        sg.explain(sg.linear, torch.ones(3), torch.ones(2, 4))
    with pytest.raises(sg.ArgumentError, match='unknown target "sm_75"'):
        sg.explain(sg.linear, torch.ones(4), torch.ones(2, 4), target="sm_75")
    with pytest.raises(sg.ArgumentTypeError, match="must be an operation"):
        sg.explain(torch.ones(4), torch.ones(2, 4))
