"""What programs expect of a PyTorch optimizer."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import dsquant
from dsquant import DSQuantError, QuantizedState
from tests.support import assert_identical, parameters, snapshot, train

pytestmark = pytest.mark.torch_versions


def bits_of(optimizer, param):
    moments = [value for value in optimizer.state[param].values() if getattr(value, "ndim", 0)]
    return [moment.bits if isinstance(moment, QuantizedState) else 32 for moment in moments]


def test_precision_follows_the_group_and_the_size():
    a, b, c, small, vector = parameters((64, 64), (64, 64), (64, 64), (63, 65), (4096,))
    groups = [
        {"params": [a], "bits": 4},
        {"params": [b], "bits": 32},
        {"params": [c, small, vector]},
    ]
    optimizer = dsquant.AdEMAMix(groups)
    train(optimizer, range(1))
    expected = [[4, 4, 8], [32] * 3, [8] * 3, [32] * 3, [8] * 3]
    assert [bits_of(optimizer, param) for param in (a, b, c, small, vector)] == expected


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_groups_schedulers_late_groups_and_missing_gradients_work_as_in_torch(lr):
    runs = []
    for cls, options in ((dsquant.AdamW, {"bits": 32}), (torch.optim.AdamW, {})):
        first, second, late, unused = params = parameters((50,), (7, 9), (30,), (5,))
        groups = [
            {"params": [first, unused]},
            {"params": [second], "weight_decay": 0.5, "eps": 0.1},
        ]
        optimizer = cls(groups, lr=copy.deepcopy(lr), **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        torch.manual_seed(0)
        for step in range(10):
            if step == 5:
                optimizer.add_param_group({"params": late, "lr": 0.03})
            optimizer.zero_grad()
            for param in (first, late, second)[: 2 + step % 2]:
                param.grad = torch.randn_like(param)
            optimizer.step()
            if step < 5:
                scheduler.step()
        assert unused not in optimizer.state
        runs.append((params, [int(optimizer.state[param]["step"]) for param in params[:3]]))
    torch.testing.assert_close(*runs)


def test_a_closure_runs_with_gradients_and_gives_the_loss():
    (param,) = parameters((5000,))
    optimizer = dsquant.AdamW([("weight", param)], lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = param.square().mean()
        loss.backward()
        return loss

    with torch.no_grad():
        losses = [optimizer.step(closure).item() for _ in range(40)]
    assert losses[-1] < losses[0] / 20


def test_hooks_run_once_and_see_the_stored_form():
    optimizer, calls = dsquant.AdamW(parameters((5000,))), []
    dsquant.Adam(parameters((1,)))  # PyTorch wraps `step` once per class
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_post_hook(
        lambda _, saved: calls.append(type(saved["state"][0]["exp_avg"]))
    )
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: calls.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: calls.append(len(loaded.state)))
    train(optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["before", "after", dict, 1, 1]


def test_grad_scaler_unscales_and_skips_overflows():
    runs = []
    for factors in ([1.0, torch.inf, 2.0], [1.0, 2.0]):
        (param,) = parameters((5000,))
        optimizer = dsquant.AdamW([param])
        scaler = torch.amp.GradScaler("cpu", enabled=len(factors) == 3)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale((param.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


def test_autograd_notices_the_step():
    (param,) = parameters((5000,))
    loss = param.square().sum()
    train(dsquant.AdamW([param]), range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copied_optimizer_continues_alike(duplicate):
    optimizer = dsquant.AdEMAMix(parameters((5000,), (9,)), bits=4)
    train(optimizer, range(2))
    twin = duplicate(optimizer)
    train(optimizer, range(2, 4))
    train(twin, range(2, 4))
    assert_identical(snapshot(twin), snapshot(optimizer))


def test_the_step_runs_under_torch_compile():
    runs = []
    for wrap in (lambda step: torch.compile(step, backend="eager"), lambda step: step):
        optimizer = dsquant.AdamW(parameters((5000,)))
        train(optimizer, range(1))
        wrap(optimizer.step)()
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


def test_changed_bits_and_assigned_floats_are_converted_aloud():
    (param,) = parameters((5000,))
    optimizer = dsquant.AdamW([param], betas=(0.5, 0.5))
    train(optimizer, range(1))
    optimizer.state[param]["exp_avg"] = torch.full((5000,), 1000.0)
    optimizer.state[param]["exp_avg_sq"].fill_(1e6)
    with pytest.warns(UserWarning, match="32-bit optimizer state to 8"):
        train(optimizer, range(1))
    optimizer.param_groups[0]["bits"] = 4
    with pytest.warns(UserWarning, match="8-bit optimizer state to 4"):
        train(optimizer, range(1))
    assert bits_of(optimizer, param) == [4, 4]
    assert optimizer.state[param]["exp_avg"].mean().item() == pytest.approx(250, rel=0.01)


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (dsquant.AdamW, {"bits": 16}, "bits=16: should be 4, 8 or 32"),
        (dsquant.AdamW, {"lr": -1}, "lr=-1"),
        (dsquant.AdamW, {"lr": float("nan")}, "lr=nan"),
        (dsquant.AdamW, {"lr": "auto"}, "lr='auto'"),
        (dsquant.AdamW, {"lr": True}, "lr=True"),
        (dsquant.AdamW, {"lr": torch.ones(2)}, "lr=tensor"),
        (dsquant.AdamW, {"betas": (0.9, 1.0)}, "betas=.*less than 1"),
        (dsquant.AdamW, {"betas": (0.9, 0.9, 0.9)}, "betas=.*at most 2"),
        (dsquant.AdamW, {"seed": 0.5}, "seed=0.5"),
        (dsquant.AdamW, {"bit": 4}, "'bit'. Did you mean 'bits'"),
        (dsquant.Adam, {"weight_decy": 0}, "Did you mean 'weight_decay'"),
        (dsquant.Lion, {"amsgrad": True}, "amsgrad"),
        (dsquant.Adam, {"differentiable": True}, "differentiable"),
        (dsquant.AdEMAMix, {"betas": (0.9, 0.999)}, "betas=.*too few"),
        (dsquant.AdEMAMix, {"t_alpha": 0}, "t_alpha=0"),
        (dsquant.AdEMAMix, {"betas": (0, 0.9, 0.9), "t_beta3": 5}, "t_beta3 needs"),
    ],
)
def test_wrong_settings_are_named_in_constructors_and_groups(cls, settings, message):
    with pytest.raises(DSQuantError, match=message):
        cls(parameters((5,)), **settings)
    optimizer = cls(parameters((5,)))
    with pytest.raises(DSQuantError, match=f"group 1.*{message}"):
        optimizer.add_param_group({"params": parameters((5,)), **settings})
    assert len(optimizer.param_groups) == 1


def test_other_keys_in_a_group_are_kept():
    extras = {"name": "embeddings", "lr_scale": 2, "initial_lr": 1, "moe": False}
    assert (
        extras.items()
        <= dsquant.AdamW([{"params": parameters((5,)), **extras}]).param_groups[0].items()
    )


def test_parameters_that_no_kernel_takes_are_refused_unless_frozen():
    with pytest.raises(DSQuantError, match="'wide' is torch.float64"):
        dsquant.AdamW([("wide", *parameters((5,), dtype=torch.float64))])
    with (
        pytest.raises(DSQuantError, match="listed twice"),
        pytest.warns(UserWarning, match="duplicate"),
    ):
        dsquant.AdamW(parameters((5,)) * 2)
    frozen = torch.nn.Parameter(torch.zeros(5, dtype=torch.uint8), requires_grad=False)
    assert dsquant.AdamW([frozen]).step() is None


def spoil_with_a_sparse_gradient(optimizer, param):
    param.grad = param.grad.to_sparse()


def spoil_with_a_rate(optimizer, param):
    optimizer.param_groups[1]["lr"] = float("inf")


def spoil_with_a_resize(optimizer, param):
    param.grad, param.data = None, torch.zeros(9000)
    param.grad = torch.zeros(9000)


def spoil_with_a_lost_moment(optimizer, param):
    del optimizer.state[param]["exp_avg_sq"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_with_a_sparse_gradient, "gradient of parameter 0 of group 1 is sparse"),
        (spoil_with_a_rate, "group 1: lr=inf"),
        (spoil_with_a_resize, r"shape \(5000,\), and the parameter \(9000,\)"),
        (spoil_with_a_lost_moment, "lacks.*exp_avg_sq"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, message):
    first, second = parameters((5000,), (5000,))
    optimizer = dsquant.AdamW([{"params": [first]}, {"params": [second]}])
    train(optimizer, range(1))
    spoil(optimizer, second)
    before = snapshot(optimizer)
    with pytest.raises(DSQuantError, match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_memory_report_counts_by_kind():
    optimizer = dsquant.AdamW(parameters((10, 512), (100,), dtype=torch.bfloat16))
    assert dsquant.memory_report(optimizer).bytes_per_parameter == 0
    train(optimizer, range(1))
    report = dsquant.memory_report(optimizer)
    assert (report.codes, report.scales, report.unquantized) == (2 * 5120, 20 * 12, 800)
    assert (report.weights, report.gradients, report.float32_state) == (10440, 10440, 8 * 5220)
    assert report.bytes_per_parameter == 11280 / 5220
    assert ["state:", "total", "11,280", "2.161"] in [
        row.split() for row in str(report).splitlines()
    ]

    plain = torch.optim.AdamW(parameters((100,)))
    train(plain, range(1))
    assert dsquant.memory_report(plain).bytes_per_parameter == 8
    with pytest.raises(DSQuantError, match="not a Linear"):
        dsquant.memory_report(torch.nn.Linear(1, 1))


def test_importing_loads_no_engine():
    code = "import sys, dsquant; print({'deepspeed', 'transformers', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
