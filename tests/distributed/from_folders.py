"""The part of ranked_runs.py in which models are given as folders, and so under FSDP2 are loaded in slices."""

import shutil
import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from llmrl import RunError, UsageError
from llmrl.distributed import sliced_loading
from llmrl.distributed.ranks import Ranks
from llmrl.distributed.slices import Slices
from llmrl.runs import parts
from tests.models.test_quantized_checkpoints import save_fp8
from tests.tiny import Spy, make_classifier, make_model, make_session, make_trainer, save, weights_of

UNREAD = {"mtp.fc.weight": torch.ones(3, 3)}
PISSA = {"peft_config": {"init_lora_weights": "pissa"}}
# The starting model, the trainer and its options.
CASES = {
    "tied": ("tied", "ppo", {"critic": "separate"}),
    "lora": ("tied", "ppo", {"critic": "separate", "use_peft": True}),
    "experts": ("experts", "grpo", {"teacher_model": "fp8"}),
    "pissa": ("tied", "ppo", {**PISSA, "critic": "separate", "critic_model": "classifier"}),
    "resized adapter": ("adapter", "grpo", {}),
}


def write_models(folder):
    save(make_model(tie_word_embeddings=True).bfloat16(), folder / "tied")
    save(make_model("qwen3_moe"), folder / "experts")
    file = folder / "experts/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | UNREAD, file, {"format": "pt"})
    save_fp8(make_model(seed=1), folder / "fp8")
    save(make_model(seed=1), folder / "other")
    save(make_classifier(), folder / "classifier")
    base = make_model().from_pretrained(save(make_model(), folder / "base"))
    base.resize_token_embeddings(270)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"], init_lora_weights=False)
    save(get_peft_model(base, config), folder / "adapter")


def trainer_for(case, models, output, **more):
    model, kind, options = CASES[case]
    options = options | {name: str(models / options[name]) for name in {"teacher_model", "critic_model"} & {*options}}
    if "peft_config" in options:
        options["peft_config"] = LoraConfig(**options["peft_config"])
    settings = {"beta": 0.1, "learning_rate": 1e-4, "save_steps": 1, "max_completion_length": 3}
    once = {"num_iterations": 1, "num_minibatches": 1}
    return make_trainer(output, kind, model=str(models / model), **settings | once | options | more)


def resumed(case, models, output):
    trainer = trainer_for(case, models, output, max_steps=2, save_steps=0)
    trainer.train(resume_from_checkpoint=True)
    with trainer.session.whole_model() as model:
        return weights_of(model)


@contextmanager
def counting_whole_weights():
    """Gives a list: the most numbers of sliced or stored weights that were whole at once, and those now."""
    counts = [0, 0]

    def let_go(count):
        counts[1] -= count

    def counted(owner):
        own = owner.read

        def read(self, dtype):
            tensor = own(self, dtype)
            counts[1] += tensor.numel()
            counts[0] = max(counts)
            weakref.finalize(tensor.untyped_storage(), let_go, tensor.numel())
            return tensor

        return mock.patch.object(owner, "read", read)

    with counted(Slices), counted(sliced_loading._Stored):
        yield counts


def run_case(case, models, folder):
    with counting_whole_weights() as counts:
        trainer = trainer_for(case, models, folder / case)
        spy = Spy(trainer)
        trainer.train()
        if (inherited := folder / "inherited" / case).exists():
            trainer_for(case, models, inherited, save_steps=0).train(resume_from_checkpoint=True)
    with trainer.session.whole_model() as model:
        result = {"gradients": spy.gradients, "model": weights_of(model), "most whole": counts[0]}
    return result | ({"resumed": resumed(case, models, inherited)} if inherited.exists() else {})


def message_of(work):
    try:
        work()
    except (UsageError, RunError) as error:
        return str(error)


def mistakes(models, folder):
    ranks = Ranks.join()
    session = make_session(model=str(models / "tied"))
    own_copy = models / ("base", "other")[bool(ranks.rank)]
    messages = {
        "reading": message_of(lambda: weights_of(session.model)),
        "other files": message_of(lambda: make_session(model=str(own_copy), use_peft=True)),
    }
    session.save_model(folder / "saved")
    before = sorted(path.name for path in (folder / "saved").iterdir())
    disk = {"side_effect": OSError("No space left on device")} if ranks.rank else {"wraps": parts.save_file}
    with mock.patch.object(parts, "save_file", **disk):
        messages["full disk"] = message_of(lambda: session.store.replace_model(folder / "saved", 1))
    ranks.on_main(lambda: None)
    is_kept = sorted(path.name for path in (folder / "saved").iterdir()) == before and not [*folder.glob(".saved*")]
    return messages | {"kept": is_kept}


def all_cases(models, folder):
    results = {case: run_case(case, models, folder) for case in CASES}
    return results | (mistakes(models, folder) if Ranks.join().size > 1 else {})


def hand_over(folder, heir):
    """The runs in `folder`, for `all_cases` to resume in `heir`."""
    for case in ("tied", "lora", "experts"):
        shutil.copytree(folder / case, heir / "inherited" / case)
