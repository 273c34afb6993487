"""PyTorch's own optimizer inputs, under the behaviours that it tests its optimizers for.

A case is an input, a behaviour and a precision. The step is tried in all three precisions, and the
other behaviours in each by turns. The inputs are those for a CPU, each also with foreach and with
fused, and the further ones for a GPU. PyTorch's class is the oracle.
"""

import copy
import io
import pickle
import warnings

import hypothesis
import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim import optimizer as torch_optimizer

import dsquant
from dsquant import DSQuantError
from dsquant.optim.state import master_weights
from tests.support import assert_identical, floats, parameters, snapshot, train

# The import would freeze PyTorch's flags, and change the profile, for every other test.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_optimizers
hypothesis.settings.load_profile("seeded")

INFOS = {info.optim_cls.__name__: info for info in common_optimizers.optim_db}
NAMES = ("Adam", "AdamW", "SGD")
PRECISIONS = [(32, torch.float32), (8, torch.bfloat16), (4, torch.float16)]
SHAPES = [(6, 40), (7,)]


def inputs(name, skip=("differentiable",)):
    info = INFOS[name]
    found = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", torch.float32, info, skip
    )
    with_foreach = info.optim_inputs_func("cpu")  # which PyTorch tries on a GPU only
    for given in with_foreach:
        given.kwargs["foreach"] = True
    return [*found, *with_foreach, *info.optim_inputs_func("cuda")[len(with_foreach) :]]


class Case:
    def __init__(self, name, settings, bits, dtype):
        self.name, self.bits, self.dtype = name, bits, dtype
        self.settings = {"momentum": 0.0, **settings} if name == "SGD" else settings

    def params(self):
        return parameters(*SHAPES, dtype=self.dtype)

    def ours(self, params=None, **more):
        settings = copy.deepcopy(self.settings) | more
        params = self.params() if params is None else params
        cls = getattr(dsquant, self.name)
        return cls(params, bits=self.bits, master_bits=32, min_8bit_size=100, **settings)

    def theirs(self, params=None, **more):
        """In float32, from the same weights."""
        flags = ("foreach", "fused", "capturable")
        settings = {k: v for k, v in copy.deepcopy(self.settings).items() if k not in flags}
        params = (
            [p.detach().float().requires_grad_() for p in self.params()]
            if params is None
            else params
        )
        return getattr(torch.optim, self.name)(params, **settings | more)

    def assert_alike(self, ours, theirs):
        for mine, exact, start in zip(weights(ours), weights(theirs), self.params(), strict=True):
            correction = ours.state.get(mine, {}).get(master_weights.KEY)
            error = (master_weights.join(mine.detach(), correction) - exact).norm()
            assert error <= {32: 1e-3, 8: 0.03, 4: 0.3}[self.bits] * (exact - start).norm()


def weights(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def both(optimizers, steps):
    for optimizer in optimizers:
        train(optimizer, steps)


def steps_as_pytorchs(case):
    both(pair := (case.ours(), case.theirs()), range(4))
    case.assert_alike(*pair)


def follows_schedulers(case):
    pair = case.ours(), case.theirs()
    for optimizer in pair:
        warm_up = lr_scheduler.LinearLR(optimizer, 0.2, total_iters=2)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        for step in range(4):
            train(optimizer, [step])
            warm_up.step()
            plateau.step(step)
    case.assert_alike(*pair)


def takes_tensors_for_rate_and_betas(case):
    pair = []
    for make in (case.ours, case.theirs):
        more = {"lr": torch.tensor([0.01])}
        if case.name != "SGD":
            more["betas"] = (torch.tensor(0.9), torch.tensor(0.99))
        pair.append(make(**more))
        train(pair[-1], range(2))
        for tensor in (more["lr"], *more.get("betas", ())):
            tensor.mul_(0.5)
        train(pair[-1], range(2, 4))
    case.assert_alike(*pair)


def gives_each_group_its_settings(case):
    pair = []
    for make, (first, second) in (
        (case.ours, case.params()),
        (case.theirs, weights(case.theirs())),
    ):
        pair.append(make([{"params": [first], "lr": 0.02, "weight_decay": 0.5}]))
        train(pair[-1], [0])
        pair[-1].add_param_group({"params": second, "weight_decay": 0.0})
        train(pair[-1], [1, 2])
    case.assert_alike(*pair)


def takes_all_settings_from_a_group(case):
    params, cls = case.params(), getattr(dsquant, case.name)
    group = {"params": params, "lr": 1e-3, **copy.deepcopy(case.settings)}
    ours = cls([group], lr=1e-28, bits=case.bits, master_bits=32, min_8bit_size=100)
    both(pair := (ours, case.theirs()), range(2))
    case.assert_alike(*pair)


def keeps_its_gradients_and_steps_an_empty_parameter(case):
    optimizer = case.ours([*case.params(), *parameters((0, 5), dtype=case.dtype)])
    for param in weights(optimizer):
        param.grad = torch.randn_like(param)
    before = [param.grad.clone() for param in weights(optimizer)]
    optimizer.step()
    optimizer.step()
    assert_identical([param.grad for param in weights(optimizer)], before)


def ignores_the_default_dtype(case):
    pair = case.ours(), case.ours()
    for optimizer, default in zip(pair, (torch.float64, torch.float32), strict=True):
        for param in weights(optimizer):
            param.grad = param.detach().clone()
        torch.set_default_dtype(default)
        try:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        finally:
            torch.set_default_dtype(torch.float32)
    assert_identical(*map(snapshot, pair))


def runs_a_closure_and_descends(case):
    optimizer = case.ours(lr=0.05)

    def closure():
        optimizer.zero_grad()
        loss = sum(param.float().square().sum() for param in weights(optimizer))
        loss.backward()
        return loss

    with torch.no_grad():
        losses = [optimizer.step(closure).item() for _ in range(3)]
    assert losses == sorted(set(losses), reverse=not case.settings.get("maximize"))


def leaves_parameters_without_gradients(case):
    optimizer = case.ours()
    assert optimizer.step() is None
    assert not optimizer.state
    train(optimizer, [0])
    optimizer.zero_grad()
    before = snapshot(optimizer)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def stands_still_at_zero_gradients(case):
    optimizer = case.ours(weight_decay=0.0)
    for param in weights(optimizer):
        param.grad = torch.ones_like(param)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_identical(weights(optimizer), case.params())


def has_pytorchs_state(case):
    both(pair := (case.ours(), case.theirs()), range(2))
    for mine, exact in zip(*map(weights, pair), strict=True):
        for key, value in pair[1].state[exact].items():
            if value is not None:
                error = (floats(pair[0].state[mine][key]) - value).norm()
                assert error <= {32: 1e-5, 8: 0.05, 4: 0.5}[case.bits] * value.norm(), key
    assert f"{case.name} (\nParameter Group 0" in repr(pair[0])


def resumed(case, change):
    """Load `change(state dict)` into a twin, and see that the two go on alike."""
    first = case.ours()
    train(first, range(2))
    saved = change(copy.deepcopy(first.state_dict()))
    second, untouched = case.ours(copy.deepcopy(weights(first))), copy.deepcopy(saved)
    second.load_state_dict(saved)
    both((first, second), range(2, 4))
    assert_identical(saved, untouched)
    assert_identical(snapshot(second), snapshot(first))


def resumes_from_a_file_of_plain_data(case):
    def through_a_file(saved):
        torch.save(saved, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    resumed(case, through_a_file)


def resumes_from_older_state_dicts(case):
    def older(saved):
        del saved["param_groups"][0]["maximize"]
        for state in saved["state"].values():
            state["step"] = int(state["step"])
        return saved

    resumed(case, older)


def resumes_from_pytorchs_state(case):
    theirs = case.theirs()
    train(theirs, range(2))
    ours = case.ours([param.detach().clone().requires_grad_() for param in weights(theirs)])
    with warnings.catch_warnings(action="ignore"):  # of the conversion
        ours.load_state_dict(theirs.state_dict())
    both((ours, theirs), range(2, 4))
    case.assert_alike(ours, theirs)


def keeps_and_loads_parameter_names(case):
    named = case.ours(list(zip(("weight", "bias"), case.params(), strict=True)))
    unnamed = case.ours()
    both((named, unnamed), range(1))
    named.load_state_dict(unnamed.state_dict())
    unnamed.load_state_dict(named.state_dict())
    for optimizer in (named, unnamed):
        assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    named.param_groups *= 2  # a repeated parameter keeps its number
    assert named.state_dict()["param_groups"][-1]["params"] == [0, 1]


def copies_and_pickles_whole(case):
    original = case.ours()
    train(original, range(2))
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    both((original, *copies), range(2, 4))
    for each in copies:
        assert {key for key in vars(original) if key[0] != "_"} <= vars(each).keys()
        assert_identical(snapshot(each), snapshot(original))


def calls_step_hooks_in_order(case):
    optimizer, calls = case.ours(), []
    with (
        torch_optimizer.register_optimizer_step_pre_hook(lambda *_: calls.append(0)),
        torch_optimizer.register_optimizer_step_post_hook(lambda *_: calls.append(3)),
        optimizer.register_step_pre_hook(lambda *_: calls.append(1)),
        optimizer.register_step_post_hook(lambda *_: calls.append(2)),
    ):
        train(optimizer, range(2))
    train(optimizer, range(1))
    assert calls == [0, 1, 2, 3] * 2


def lets_hooks_change_state_dicts(case):
    def set_rate(rate):
        return lambda _, saved: saved | {"param_groups": [saved["param_groups"][0] | {"lr": rate}]}

    optimizer, seen = case.ours(), []
    train(optimizer, range(1))
    optimizer.register_state_dict_pre_hook(lambda it: it.state.update(note=1))
    optimizer.register_state_dict_post_hook(
        lambda _, saved: saved | {"had": saved["state"]["note"]}
    )
    optimizer.register_load_state_dict_pre_hook(set_rate(0.25))
    optimizer.register_load_state_dict_pre_hook(set_rate(0.5), prepend=True)
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(len(it.state)), True)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    train(optimizer, range(1))
    assert (saved["had"], optimizer.state["note"], seen) == (1, 1, [3])
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert dsquant.memory_report(optimizer).parameters == 247


BEHAVIOURS = [
    steps_as_pytorchs,
    follows_schedulers,
    takes_tensors_for_rate_and_betas,
    gives_each_group_its_settings,
    takes_all_settings_from_a_group,
    keeps_its_gradients_and_steps_an_empty_parameter,
    ignores_the_default_dtype,
    runs_a_closure_and_descends,
    leaves_parameters_without_gradients,
    stands_still_at_zero_gradients,
    has_pytorchs_state,
    resumes_from_a_file_of_plain_data,
    resumes_from_older_state_dicts,
    resumes_from_pytorchs_state,
    keeps_and_loads_parameter_names,
    copies_and_pickles_whole,
    calls_step_hooks_in_order,
    lets_hooks_change_state_dicts,
]


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
@pytest.mark.parametrize("name", NAMES)
def test_every_input(name, behaviour):
    assert len(inputs(name)) >= 20
    for number, given in enumerate(inputs(name)):
        turn = (number + BEHAVIOURS.index(behaviour)) % len(PRECISIONS)
        for precision in PRECISIONS if behaviour is steps_as_pytorchs else [PRECISIONS[turn]]:
            try:
                behaviour(Case(name, given.kwargs, *precision))
            except Exception as error:
                error.add_note(f"{given.desc}: {given.kwargs}, {precision}")
                raise


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_float64_and_complex_are_refused(name, dtype):
    for given in inputs(name):
        with pytest.raises(DSQuantError, match=f"is {dtype}; float32"):
            Case(name, given.kwargs, 8, dtype).ours()


@pytest.mark.parametrize("name", NAMES)
def test_differentiable_is_refused_where_pytorch_cannot_train_a_parameter_either(name):
    for given in inputs(name, skip=("foreach", "fused")):
        case = Case(name, given.kwargs, 8, torch.float32)
        if given.kwargs.get("differentiable"):
            with pytest.raises(DSQuantError, match="differentiable=True is not supported"):
                case.ours()
            with pytest.raises(RuntimeError, match="leaf Variable"):
                train(case.theirs(), range(1))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_wrong_inputs_are_errors_of_the_same_type(name):
    for wrong in INFOS[name].optim_error_inputs_func("cpu", torch.float32):
        given = wrong.optimizer_error_input
        params = parameters((3,)) if given.params is None else given.params
        if "capturable=False" in wrong.error_regex or "both Tensors" in wrong.error_regex:
            getattr(dsquant, name)(params, **given.kwargs)  # limits of PyTorch's implementations
            continue
        # PyTorch only warns of a parameter that is listed twice, and then steps it twice.
        with pytest.raises(ValueError if wrong.error_type is UserWarning else wrong.error_type):
            getattr(dsquant, name)(params, **given.kwargs)
