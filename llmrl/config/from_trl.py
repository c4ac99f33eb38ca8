"""Translates a `trl.GRPOConfig` into ours. `TABLE`, at the end, says what becomes of each of its fields."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from llmrl.config.grpo import GRPOConfig
from llmrl.config.options import SAMPLING_ADVICE, bad_values, declared_types, refuse
from llmrl.redaction import redacted

_NORMALIZERS = {"dapo": "tokens", "cispo": "tokens", "grpo": "sequences", "dr_grpo": "constant", "luspo": "constant"}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
_ROUNDED_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
_NO_CAP = 1e9


def trl_class(args: Any) -> Any:
    """`trl.GRPOConfig` if `args` is one, found without importing TRL."""
    kinds = (kind for kind in type(args).__mro__ if kind.__module__.startswith("trl.trainer."))
    return next((kind for kind in kinds if kind.__name__ == "GRPOConfig"), None)


def _word(value: Any) -> Any:
    """transformers keeps some choices as members of an enum."""
    return getattr(value, "value", value)


class Translation:
    """`rows` is the training set's length, once that is known. TRL's epochs and shares of the run depend on it."""

    def __init__(self, args: Any, rows: int | None = None) -> None:
        self.trl = args
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []
        self.problems: list[str] = []
        # A subclass's fields are its script's own business, but an attribute that was added is meant for us.
        names = vars(args).keys() - {field.name for field in dataclasses.fields(args)}
        added = {name: getattr(args, name) for name in declared_types(GRPOConfig) if name in names}
        if added.pop("preset", None) is not None:
            self.cannot("preset", "TRL's own defaults would win over it, so pass llmrl.GRPOConfig(preset=...) as args")
        # The run's length depends on these two. A bad value is refused below.
        sizes = {name: value for name, value in added.items() if isinstance(value, int) and value > 0}
        minibatches = max(args.steps_per_generation // args.gradient_accumulation_steps, 1)
        self.prompts = sizes.get("prompts_per_step", args.generation_batch_size // args.num_generations)
        self.minibatches = sizes.get("num_minibatches", minibatches)
        self.updates_per_step = self.minibatches * args.num_iterations
        # TRL drops an epoch's last, incomplete batch.
        self.steps_per_epoch = None if rows is None else max(rows // self.prompts, 1)

        for field in dataclasses.fields(trl_class(args)):
            TABLE.get(field.name, _unknown(field))(self, field.name)
        self.options |= added
        refuse([*self.problems, *bad_values(GRPOConfig, self.options)], "llmrl cannot honour this trl.GRPOConfig:")
        self.config = GRPOConfig(**self.options)

    @property
    def updates(self) -> int | None:
        """TRL's optimizer steps over the whole run."""
        if self.trl.max_steps > 0:
            return self.trl.max_steps
        if self.steps_per_epoch is None:
            return None
        return math.ceil(self.trl.num_train_epochs * self.steps_per_epoch * self.updates_per_step)

    def interval(self, strategy: Any, updates: float) -> int:
        """In our steps, from TRL's epoch, number of optimizer steps, or share of the run."""
        if _word(strategy) == "epoch":
            return self.steps_per_epoch or 1
        return math.ceil((updates * (self.updates or 1) if updates < 1 else updates) / self.updates_per_step)

    def cannot(self, name: str, advice: str) -> None:
        self.problems.append(f"{name}={_word(getattr(self.trl, name))!r:.60}: {advice}.")

    def describe(self) -> str:
        chosen = redacted({name: getattr(self.config, name) for name in self.options if self.config.chose(name)})
        shown = ", ".join(f"{name}={value!r}" for name, value in chosen.items())
        return "\n".join([f"TRL's config resolves to: {shown}. Every other option has llmrl's default.", *self.notes])


type Rule = Callable[[Translation, str], None]


def _same(to: Translation, name: str) -> None:
    to.options[name] = getattr(to.trl, name)


def _passed_over(to: Translation, name: str) -> None:
    """It cannot change the result."""


def _read_with_another(to: Translation, name: str) -> None:
    """The rule of the field that it qualifies reads it."""


def _only(*values: Any, advice: str = "llmrl has no such feature") -> Rule:
    def rule(to: Translation, name: str) -> None:
        if getattr(to.trl, name) not in values:
            to.cannot(name, advice)

    return rule


def _unknown(field: dataclasses.Field) -> Rule:
    """A later TRL may add fields, which do no harm at their defaults."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return _only(default, advice="this release of llmrl does not know the option")


def _batch(to: Translation, name: str) -> None:
    trl = to.trl
    to.options |= {"prompts_per_step": to.prompts, "num_minibatches": to.minibatches}
    if trl.steps_per_generation % trl.gradient_accumulation_steps:
        to.cannot(
            "steps_per_generation",
            "an update never spans two rollouts here, so make it a multiple of "
            f"gradient_accumulation_steps={trl.gradient_accumulation_steps}",
        )


def _length(to: Translation, name: str) -> None:
    to.options |= {"num_train_epochs": to.trl.num_train_epochs}
    if to.updates is not None:
        to.options["max_steps"] = steps = math.ceil(to.updates / to.updates_per_step)
        if to.updates_per_step > 1:
            to.notes.append(
                f"A step here is a rollout with {to.updates_per_step} updates, so TRL's {to.updates} optimizer steps "
                f"become {steps} steps, or {steps * to.updates_per_step} updates."
            )


def _schedule(to: Translation, name: str) -> None:
    kind = _word(to.trl.lr_scheduler_type)
    if kind not in ("constant", "constant_with_warmup", "linear", "cosine"):
        return to.cannot(name, "choose constant, constant_with_warmup, linear or cosine")
    to.options |= {
        "lr_scheduler_type": kind.removesuffix("_with_warmup"),
        "warmup_steps": 0 if kind == "constant" else to.trl.warmup_steps,
        "schedule_by_update": to.updates_per_step > 1,
    }


def _optimizer(to: Translation, name: str) -> None:
    if (kind := _word(to.trl.optim)) in _ROUNDED_ADAMW:
        to.notes.append(f"{kind} runs as AdamW with fp32 moments, which take 8 bytes for each trained weight.")
    elif kind not in _ADAMW:
        to.cannot(name, "the optimizer is AdamW")


def _loss(to: Translation, name: str) -> None:
    trl, kind = to.trl, to.trl.loss_type
    # BNPO averages over the tokens of each device's batch, which is one of our normalisers at either extreme.
    if kind == "bnpo" and trl.per_device_train_batch_size in (1, trl.generation_batch_size // to.minibatches):
        kind = "grpo" if trl.per_device_train_batch_size == 1 else "dapo"
    if kind == "bnpo":
        return to.cannot(name, "its result depends on how the batch is split, and dapo is its form without that")
    if kind not in _NORMALIZERS:
        return to.cannot(name, "pass it as loss_func, as recipes/sapo.py does, with loss_type grpo or dapo")
    to.options |= {"normalizer": _NORMALIZERS[kind]} | ({"normalizer_length": 1} if kind == "luspo" else {})
    if trl.entropy_coef and _NORMALIZERS[kind] == "constant":
        to.cannot("entropy_coef", f"the bonus would be divided by {kind}'s constant here, and not by the tokens")
    if kind == "cispo":
        to.options |= {"trust_region": "cispo", "max_ratio": trl.epsilon_high}
        return None
    to.options |= {"epsilon": trl.epsilon, "epsilon_high": trl.epsilon_high}
    if trl.delta is not None:
        to.options |= {"trust_region": "dual_clip", "max_ratio": trl.delta}
        if trl.delta < 1 + (trl.epsilon_high or trl.epsilon):
            to.cannot("delta", "it must not be below 1 + epsilon_high")
    return None


def _kl(to: Translation, name: str) -> None:
    _same(to, name)
    if to.trl.beta and not to.trl.use_bias_correction_kl:
        to.cannot("use_bias_correction_kl", "without it, the KL term has the gradient of the opposite divergence")


def _masking(to: Translation, name: str) -> None:
    _same(to, name)
    if to.trl.mask_truncated_completions and to.trl.loss_type not in ("dapo", "cispo"):
        to.notes.append("The loss is averaged over the completions that are not masked. TRL counts masked ones too.")


def _precision(to: Translation, name: str) -> None:
    to.options["precision"] = "auto" if to.trl.bf16 or to.trl.fp16 else "fp32"
    if to.trl.fp16:
        to.notes.append("fp16 runs as bf16 where the device has it, and otherwise as fp32.")


def _checkpointing(to: Translation, name: str) -> None:
    to.options["gradient_checkpointing"] = bool(to.trl.activation_checkpointing or to.trl.gradient_checkpointing)


def _loading(to: Translation, name: str) -> None:
    # Scripts fill these from a ModelConfig, unset ones too. Each rank loads the model on its own device.
    given = (to.trl.model_init_kwargs or {}).items()
    to.options[name] = {key: value for key, value in given if value is not None and key != "device_map"} or None


def _turns(to: Translation, name: str) -> None:
    calls = to.trl.max_tool_calling_iterations
    to.options["max_turns"] = (to.trl.max_completion_length or 1) if calls is None else calls + 1


def _engine(to: Translation, name: str) -> None:
    trl = to.trl
    corrects = trl.use_vllm and trl.vllm_importance_sampling_correction
    to.options["sampler_correction_cap"] = (trl.vllm_importance_sampling_clip_max or _NO_CAP) if corrects else None
    if corrects and (trl.vllm_importance_sampling_mode != "token_truncate" or trl.vllm_importance_sampling_clip_min):
        to.notes.append("The sampler's rounding is corrected token by token, with an upper cap alone.")
    if trl.use_vllm and trl.vllm_mode == "server":
        address = trl.vllm_server_base_url or f"http://{trl.vllm_server_host}:{trl.vllm_server_port}"
        to.options["vllm_server_base_url"] = address
    elif trl.use_vllm:
        to.notes.append("The built-in engine samples in place of a colocated vLLM.")


def _evaluation(to: Translation, name: str) -> None:
    trl = to.trl
    to.options["num_generations_eval"] = trl.num_generations_eval or trl.num_generations
    to.options["eval_temperature"] = trl.temperature
    if _word(trl.eval_strategy) != "no":
        to.options["eval_steps"] = to.interval(trl.eval_strategy, trl.eval_steps or trl.logging_steps)


def _saving(to: Translation, name: str) -> None:
    strategy = _word(to.trl.save_strategy)
    if strategy == "best":
        return to.cannot(name, "choose steps, and set the attribute keep_best")
    to.options["save_steps"] = 0 if strategy == "no" else to.interval(strategy, to.trl.save_steps)
    to.options["save_total_limit"] = to.trl.save_total_limit or None
    return None


def _clipping(to: Translation, name: str) -> None:
    to.options[name] = to.trl.max_grad_norm or 0.0


def _trackers(to: Translation, name: str) -> None:
    to.options[name] = to.trl.report_to or "none"


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_LAUNCH_ADVICE = "launch with one of the configs in recipes/accelerate"

TABLE: dict[str, Rule] = {
    **_each(
        _same,
        """output_dir seed run_name push_to_hub hub_model_id hub_private_repo trust_remote_code
        shuffle_dataset learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon num_iterations num_generations
        max_completion_length temperature chat_template_kwargs reward_weights scale_rewards importance_sampling_level
        entropy_coef""",
    ),
    # Translated, each with the fields that its rule also reads
    "generation_batch_size": _batch,
    **_each(_read_with_another, "per_device_train_batch_size gradient_accumulation_steps steps_per_generation"),
    "max_steps": _length,
    "num_train_epochs": _read_with_another,
    "lr_scheduler_type": _schedule,
    "warmup_steps": _read_with_another,
    "optim": _optimizer,
    "max_grad_norm": _clipping,
    "loss_type": _loss,
    **_each(_read_with_another, "epsilon epsilon_high delta"),
    "beta": _kl,
    "use_bias_correction_kl": _read_with_another,
    "mask_truncated_completions": _masking,
    "bf16": _precision,
    "fp16": _read_with_another,
    "activation_checkpointing": _checkpointing,
    "gradient_checkpointing": _read_with_another,
    "model_init_kwargs": _loading,
    "max_tool_calling_iterations": _turns,
    "use_vllm": _engine,
    **_each(
        _read_with_another,
        """vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap""",
    ),
    "eval_strategy": _evaluation,
    **_each(_read_with_another, "eval_steps num_generations_eval"),
    "report_to": _trackers,
    "save_strategy": _saving,
    **_each(_read_with_another, "save_steps save_total_limit"),
    # The trainer reads these itself. The token must stay out of our config, which is written to files.
    **_each(_read_with_another, "hub_token use_cpu"),
    # Refused, unless they are switched off
    **_each(_only(None, 0, advice=SAMPLING_ADVICE), "top_k min_p"),
    **_each(_only(None, 1, advice=SAMPLING_ADVICE), "top_p repetition_penalty"),
    **_each(_only(None, {}, advice=SAMPLING_ADVICE), "generation_kwargs vllm_structured_outputs_regex"),
    **_each(_only(None, False, [], "", advice=_LAUNCH_ADVICE), "fsdp deepspeed parallelism_config"),
    "multi_objective_aggregation": _only("sum_then_normalize", advice="rewards are summed and then normalised"),
    "top_entropy_quantile": _only(1, advice="mask by entropies in a loss_func"),
    "off_policy_mask_threshold": _only(None, advice="mask by sequences in a loss_func"),
    "cast_lm_head_to_fp32": _only(False, advice="the head computes as the model does, in fp32 with bf16=False"),
    "load_best_model_at_end": _only(False, advice="set the attribute keep_best, which saves that model in best/"),
    "metric_for_best_model": _only(None, "reward", "eval_reward", advice="the best model is that of eval_reward"),
    "hub_revision": _only(None, "main", advice="the model is pushed to main"),
    **_each(
        _only(None, False, {}, ""),
        """lr_scheduler_kwargs optim_args optim_target_modules neftune_noise_alpha router_aux_loss_coef sync_ref_model
        use_adaptive_entropy ignore_data_skip log_completions_hub_repo""",
    ),
    # Passed over: what only a refused feature reads
    **_each(
        _passed_over,
        """sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
        fsdp_config greater_is_better""",
    ),
    # ... what TRL's own GRPO trainer does not read, and what is always so here
    **_each(
        _passed_over,
        """label_smoothing_factor label_names data_seed train_sampling_strategy length_column_name do_train do_eval
        do_predict resume_from_checkpoint auto_find_batch_size prediction_loss_only average_tokens_across_devices
        dataloader_drop_last remove_unused_columns disable_dropout full_determinism""",
    ),
    # ... speed and memory
    **_each(
        _passed_over,
        """tf32 bf16_full_eval fp16_full_eval activation_checkpointing_kwargs gradient_checkpointing_kwargs
        torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache
        torch_empty_cache_steps pad_to_multiple_of cache_implementation ds3_gather_for_generation
        use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged
        per_device_eval_batch_size eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
        batch_eval_metrics dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order accelerator_config local_rank
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout
        vllm_model_impl vllm_enable_sleep_mode vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization
        vllm_max_model_length vllm_tensor_parallel_size""",
    ),
    # ... and what is logged or kept, where and when
    **_each(
        _passed_over,
        """logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
        log_level_replica disable_tqdm debug skip_memory_metrics include_num_input_tokens_seen include_for_metrics
        log_completions log_multimodal num_completions_to_print log_unique_prompts project trackio_space_id
        trackio_bucket_id trackio_static_space_id eval_delay eval_on_start save_only_model save_on_each_node
        enable_jit_checkpoint restore_callback_states_from_checkpoint hub_strategy hub_always_push""",
    ),
}
