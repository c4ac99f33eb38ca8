"""The options that both trainers share."""

import re
from dataclasses import InitVar, dataclass, fields
from typing import Any, ClassVar, Literal

from llmrl.config.options import Checked, option, refuse, rules_of
from llmrl.redaction import redacted

MAX_GENERATIONS, MAX_EPISODES = 2**14, 2**20  # for one prompt, and in one rollout
MAX_STALENESS = 64
REWARD_MODEL_BETA = 0.05
# Tabs and line breaks are ordinary, unless the rest of a LaTeX command follows.
_LOST_BACKSLASH = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]|\r(?!\n)|\t(?:ext[a-z]*\{|imes\b|heta\b|frac\{)|\neq\b")

Precision = Literal["auto", "bf16", "fp32"]
Tracker = Literal["none", "tensorboard", "trackio", "wandb"]
# HfArgumentParser refuses these unions, unless they are aliases.
type Trackers = Tracker | list[Tracker]
type Names = str | list[str] | None


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(metaclass=Checked):
    # Not an option. Through it, `Checked` tells what `dataclasses.replace` has changed from what it has only copied.
    copied_from: InitVar[Any] = property(lambda self: self)
    given: ClassVar[frozenset[str]]  # the options that the user set
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    # The run
    output_dir: str = option("runs/llmrl", "Folder for metrics, checkpoints and the model.", free_on_resume=True)
    overwrite_output_dir: bool = option(False, "Replace a run that output_dir holds.", free_on_resume=True)
    max_steps: int | None = option(
        None, "Rollouts to train on. Overrides num_train_epochs.", at_least=1, free_on_resume=True
    )
    num_train_epochs: float = option(1.0, "Passes over the dataset.", above=0, free_on_resume=True)
    seed: int = option(42, "Decides data order, samples, minibatches and a new adapter.", at_least=0)
    save_steps: int = option(50, "Steps between checkpoints; 0 for none.", at_least=0, free_on_resume=True)
    save_total_limit: int | None = option(2, "Checkpoints to keep.", at_least=1, free_on_resume=True)
    report_to: Trackers = option("none", "Trackers that also get the metrics.", free_on_resume=True)
    run_name: str | None = option(None, "For trackers and the model card; the folder's if unset.", free_on_resume=True)
    push_to_hub: bool = option(False, "Upload the final model and its card to the hub.", free_on_resume=True)
    hub_model_id: str | None = option(None, "The repository; output_dir's name if unset.", free_on_resume=True)
    hub_private_repo: bool | None = option(
        True, "Whether a new repository is private; null leaves that to the hub.", free_on_resume=True
    )

    # Data
    dataset_config: str | None = option(None, "Subset of a hub dataset.", free_on_resume=True)
    dataset_train_split: str = option("train", "Split of a named train_dataset.", free_on_resume=True)
    dataset_test_split: str = option("test", "Split of a named eval_dataset.", free_on_resume=True)
    dataset_streaming: bool = option(False, "Read a named train_dataset as it is needed, in order.")
    shuffle_dataset: bool = option(True, "Draw rows in a new order each epoch.")
    prompt_column: str = option("prompt", "Column that holds the prompt, as text or as messages.")
    prompt_template: str | None = option(None, "Builds the prompt from columns, as in 'Solve: {question}'.")
    system_prompt: str | None = option(None, "System message for prompts that have none. Implies as_chat.")
    as_chat: bool = option(False, "Send a text prompt as a user message, through the chat template.")
    chat_template_kwargs: dict[str, Any] | None = option(None, "Passed to the chat template.")
    image_processor_kwargs: dict[str, Any] | None = option(None, "Replace settings of the model's image processor.")
    skip_long_prompts: bool = option(False, "Skip and count rows that do not fit the context.", free_on_resume=True)

    # Sampling
    prompts_per_step: int = option(8, "Prompts in each rollout, over all devices.", at_least=1)
    num_generations: int = option(8, "Completions for each prompt.", at_least=1, at_most=MAX_GENERATIONS)
    max_completion_length: int = option(256, "Most tokens after the prompt, over all turns.", at_least=1, at_most=2**20)
    temperature: float = option(1.0, "Used both to sample and to score.", above=0)
    stop_strings: list[str] | None = option(None, "A reply ends with the token that completes one of these.")
    max_staleness: int = option(
        0, "Steps that sampling may run ahead of the update.", at_least=0, at_most=MAX_STALENESS, free_on_resume=True
    )

    # Tools and environments
    max_turns: int = option(16, "Most turns that the model takes in an episode.", at_least=1)
    max_turn_length: int | None = option(None, "Most tokens in one turn; a longer one is cut there.", at_least=1)
    tool_timeout: float = option(
        60.0,
        "Seconds for one call of a tool or environment, or between an agent's calls.",
        above=0,
        free_on_resume=True,
    )
    max_tool_output: int = option(8000, "Characters of a tool's or environment's text to keep.", at_least=1)

    # Rewards
    reward_weights: list[float] | None = option(None, "One weight for each reward; 1 if unset.")
    reward_timeout: float = option(300.0, "Seconds that one call of a reward may take.", above=0, free_on_resume=True)
    max_reward_failure_rate: float = option(
        0.0,
        "Share of a step's completions that may stay unscored because a reward failed on their groups.",
        at_least=0,
        at_most=1,
        free_on_resume=True,
    )
    mask_truncated_completions: bool = option(False, "Do not train on replies that were cut at the length limit.")
    overlong_buffer: float = option(
        0.0, "Last share of max_completion_length, over which a penalty grows to 1.", at_least=0, at_most=1
    )

    # The loss
    trust_region: Literal["clip", "dual_clip", "cispo", "none"] = option("clip", "How the ratio is bounded.")
    epsilon: float = option(0.2, "The ratio is clipped at 1 - epsilon.", above=0, at_most=1)
    epsilon_high: float | None = option(None, "... and at 1 + epsilon_high; epsilon if unset.", above=0)
    max_ratio: float = option(3.0, "The cap of dual_clip and cispo.", above=1)
    importance_sampling_level: Literal["token", "sequence"] = option("token", "A ratio for each token or reply.")
    normalizer: Literal["tokens", "sequences", "constant"] = option(
        "tokens", "Average over all tokens, within and then over replies, or over replies x normalizer_length."
    )
    normalizer_length: int | None = option(None, "For constant; max_completion_length if unset.", at_least=1)
    sampler_correction_cap: float | None = option(
        2.0, "Cap on the weight that corrects for the sampler's rounding and staleness; null for no weight.", at_least=1
    )
    beta: float = option(
        0.0,
        f"Coefficient of the KL to the starting policy; {REWARD_MODEL_BETA} if unset with a reward model.",
        at_least=0,
    )
    kl_in: Literal["loss", "reward"] = option("loss", "Where the KL term goes.")
    adaptive_kl_target: float | None = option(None, "Steer beta towards this KL, in nats a reply.", above=0)
    entropy_coef: float = option(0.0, "Coefficient of the entropy bonus.", at_least=0)
    teacher_coef: float = option(1.0, "Weight of teacher_model's term in each token's advantage.", above=0)

    # Optimisation
    learning_rate: float | None = option(
        None, "AdamW's rate. If unset, 1e-5 x min(1, 768 / hidden size), and 20 times that for an adapter.", at_least=0
    )
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = option("constant", "The rate after warm-up.")
    warmup_steps: float = option(0, "Steps over which the rate rises from 0; below 1, a share of the run.", at_least=0)
    schedule_by_update: bool = option(False, "The schedule and warmup_steps count optimizer updates, not steps.")
    adam_beta1: float = option(0.9, "AdamW's decay of its mean gradient.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's decay of its mean squared gradient.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only.", at_least=0)
    max_grad_norm: float = option(1.0, "Gradients are scaled down to this norm; 0 for never.", at_least=0)
    num_iterations: int = option(1, "Epochs over each rollout.", at_least=1, at_most=1000)
    num_minibatches: int = option(1, "Optimizer updates in each epoch.", at_least=1)
    target_kl: float | None = option(
        None, "End a step's updates once the KL a token from the sampling policy passes this.", above=0
    )

    # The model and its memory
    model_init_kwargs: dict[str, Any] | None = option(None, "Passed to from_pretrained.")
    trust_remote_code: bool = option(
        False, "Run the code that comes with model, teacher_model and critic_model.", free_on_resume=True
    )
    precision: Precision = option(
        "auto", "Of the arithmetic; trained weights are fp32. auto is bf16 where it is fast.", free_on_resume=True
    )
    use_peft: bool = option(False, "Train a LoRA adapter.")
    lora_r: int = option(16, "The adapter's rank.", at_least=1, at_most=8192)
    lora_alpha: int = option(32, "The adapter is scaled by lora_alpha / lora_r.", at_least=1)
    lora_target_modules: Names = option(
        None, "Modules that get an adapter; if unset, the language model's plain linear layers."
    )
    gradient_checkpointing: bool = option(False, "Recompute layers to save memory.", free_on_resume=True)
    max_tokens_per_batch: int | None = option(
        None, "Tokens in one forward pass; from the device's memory if unset.", at_least=1, free_on_resume=True
    )
    max_cache_tokens: int | None = option(
        None, "Tokens in the sampler's KV cache; from the device's memory if unset.", at_least=1, free_on_resume=True
    )

    # vLLM
    vllm_server_base_url: Names = option(
        None, "Generate through this vLLM server, or these, instead of the built-in engine.", free_on_resume=True
    )
    vllm_weights_dir: str | None = option(
        None, "A folder that the servers see under the same path; inside output_dir if unset.", free_on_resume=True
    )
    vllm_server_timeout: float = option(600.0, "Seconds to wait for one answer.", above=0, free_on_resume=True)

    # Evaluation
    eval_size: int | None = option(
        None, "Rows of eval_dataset to use or, without one, rows to hold out of train_dataset.", at_least=1
    )
    eval_steps: int | None = option(
        None, "Steps between evaluations, beside those before and after.", at_least=1, free_on_resume=True
    )
    num_generations_eval: int = option(1, "Completions for each held-out prompt.", at_least=1, at_most=MAX_GENERATIONS)
    eval_temperature: float = option(0.0, "0 is greedy.", at_least=0)
    eval_top_k: int = option(0, "0 keeps every token.", at_least=0)
    eval_top_p: float = option(1.0, "1 keeps every token.", above=0, at_most=1)
    eval_max_completion_length: int | None = option(None, "max_completion_length if unset.", at_least=1)
    pass_threshold: float = option(1.0, "A reply is correct when the first reward gives at least this.")
    keep_best: bool = option(False, "Keep the model with the best evaluation in best/.", free_on_resume=True)

    def __post_init__(self, copied_from: Any) -> None:
        refuse([reason for broken, reason in self._contradictions() if broken])

    def _contradictions(self) -> list[tuple[bool, str]]:
        episodes = self.prompts_per_step * self.num_generations
        return [
            (
                episodes > MAX_EPISODES,
                f"prompts_per_step x num_generations is {episodes:,}, and the limit is {MAX_EPISODES:,}.",
            ),
            (
                self.num_minibatches > episodes,
                f"num_minibatches is {self.num_minibatches}, but a step has only {episodes} completions.",
            ),
            (
                self.adaptive_kl_target is not None and self.beta == 0,
                "adaptive_kl_target scales beta, which is 0. Give beta a starting value, such as 0.05.",
            ),
            (
                self.target_kl is not None and self.updates_per_step == 1,
                "target_kl stops a step's later updates, but there is only one. Raise num_iterations or "
                "num_minibatches, or set adaptive_kl_target to steer the KL to the starting policy.",
            ),
            (
                self._chose_value("epsilon_high") and self.trust_region in ("cispo", "none"),
                f"epsilon_high does nothing under trust_region={self.trust_region}. CISPO's cap is max_ratio.",
            ),
            (
                self._chose_value("normalizer_length") and self.normalizer != "constant",
                "normalizer_length needs normalizer=constant.",
            ),
            (
                self.num_generations_eval > 1 and self.eval_temperature == 0,
                "Greedy completions of a prompt are all the same. Set eval_temperature above 0, "
                "or num_generations_eval to 1.",
            ),
            *(
                (
                    True,
                    f"{name} holds the control character {found[0][0]!r}, probably from a backslash in double quotes, "
                    r"as in \boxed. Use single quotes in YAML, or r'...' in Python.",
                )
                for name in ("system_prompt", "prompt_template")
                if (found := _LOST_BACKSLASH.search(getattr(self, name) or ""))
            ),
            ("" in (self.stop_strings or ()), "stop_strings holds an empty string, which would end every reply."),
        ]

    def select[T](self, kind: type[T], **given: Any) -> T:
        """The dataclass `kind`, with the options that it names. So each part sees only those that it reads."""
        names = (field.name for field in fields(kind))  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names if hasattr(self, name)} | given)

    def fixed_options(self) -> dict[str, Any]:
        """Those that decide what is learned, as text without secrets. `model_init_kwargs` may name a rank's device."""
        names = [field.name for field in fields(self) if not rules_of(field).free_on_resume]
        return {name: repr(redacted(getattr(self, name))) for name in names if name != "model_init_kwargs"}

    def chose(self, name: str) -> bool:
        """Whether this option differs from what its default and any preset would make it."""
        preset = self.presets.get(getattr(self, "preset", ""), {})
        return getattr(self, name) != preset.get(name, getattr(type(self), name))

    def _chose_value(self, name: str) -> bool:
        return getattr(self, name) is not None and self.chose(name)

    @property
    def eval_length(self) -> int:
        return self.eval_max_completion_length or self.max_completion_length

    @property
    def trust_kwargs(self) -> dict[str, Any]:
        return {"trust_remote_code": True} if self.trust_remote_code else {}

    @property
    def loading_kwargs(self) -> dict[str, Any]:
        """For the policy's `from_pretrained`."""
        return (self.model_init_kwargs or {}) | self.trust_kwargs

    @property
    def updates_per_step(self) -> int:
        return self.num_iterations * self.num_minibatches

    @property
    def schedule_points_per_step(self) -> int:
        return self.updates_per_step if self.schedule_by_update else 1

    @property
    def compares_groups(self) -> bool:
        """Whether a completion's baseline is the others of its prompt."""
        return False
