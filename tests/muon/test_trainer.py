"""Muon under Trainer."""

import pytest

import dsquant
from tests.support import assert_identical

pytestmark = pytest.mark.slow


def with_trainer(folder, stage, resume):
    import transformers
    from accelerate.state import AcceleratorState

    from dsquant.deepspeed import compat
    from tests.hf.support import TOKENS, tiny

    compat.skip_shared_memory_op()
    options, given = {}, (dsquant.Muon, {"lr": 0.02, "adamw_lr": 0.003})
    if stage:
        params = {"lr": "auto", "weight_decay": "auto", "adam_lr": 0.003}
        config = {"optimizer": {"type": "Muon", "params": params}, "dsquant": {"optimizer": {}}}
        config |= {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
        options, given = {"deepspeed": config}, None
    args = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=0.02,
        weight_decay=0.1,
        lr_scheduler_type="constant",
        use_cpu=not stage,
        **options,
    )
    model, data = tiny("llama"), [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    trainer = transformers.Trainer(model, args, train_dataset=data, optimizer_cls_and_kwargs=given)
    try:
        trainer.train(resume and f"{folder}/checkpoint-2")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert dsquant.memory_report(trainer.optimizer).codes
    groups = [(g["use_muon"], g["lr"], g["weight_decay"]) for g in trainer.optimizer.param_groups]
    return groups, model.state_dict()


@pytest.mark.parametrize("stage", [None, 2])
def test_trainer_keeps_its_groups_and_resumes_exactly(ranks, tmp_path, stage):
    ((groups, weights),) = ranks(1).run(with_trainer, str(tmp_path), stage, False)
    assert groups == [(True, 0.02, 0.1), (False, 0.003, 0.1), (False, 0.003, 0.0)]
    assert_identical(ranks(1).run(with_trainer, str(tmp_path), stage, True)[0][1], weights)
