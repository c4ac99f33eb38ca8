"""Opens models, tokenizers and adapters by name or folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file
lazy from peft import load_peft_weights

from llmrl.errors import UsageError
from llmrl.models.adapters import merge_adapter, open_adapter
from llmrl.models.hub_kernels import moved_to
from llmrl.models.internals import forget_loaded_names, skeleton
from llmrl.models.names import PEFT_PREFIX
from llmrl.models.origin import Place, files_of_processor, read_processor_files, record_origin
from llmrl.models.precision import cast_weights, with_usable_attention
from llmrl.models.quantized import dequantizing_arguments, require_known_weights
from llmrl.models.unwrapping import unwrapped
from llmrl.models.vision.processor import Processor, reads_pictures
from llmrl.models.witness import WITNESS_FILE, check_witness, is_finer_than_bf16

_HUB_KEYS = ("revision", "token", "cache_dir", "trust_remote_code", "subfolder", "local_files_only")


@contextmanager
def explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load {what} {name!r}. Give a folder or a hub name such as 'owner/model', and log in with "
            f"`hf auth login` if it is gated. ({cause})"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides transformers' table of missing weights, where we report them ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class ModelSource:
    """A model that may not be loaded yet. Its config and tokenizer come first, so that mistakes show early."""

    def __init__(self, model: Any, init_kwargs: Mapping[str, Any] | None = None) -> None:
        if model is None:
            raise UsageError("No model was given. Set model to a hub name or a folder.")
        self._kwargs = dict(init_kwargs or {})
        self._hub_kwargs = {key: self._kwargs[key] for key in _HUB_KEYS if key in self._kwargs}
        self._loaded = unwrapped(model) if isinstance(model, torch.nn.Module) else None
        self._base: str | None = None
        self._processor_files: dict[str, bytes] = {}
        self._processor: Processor | None = None
        if self._loaded is not None:
            model = self._loaded
            if self._kwargs.keys() - {"trust_remote_code"}:
                raise UsageError("model_init_kwargs has no effect on a model that is already loaded.")
            if hasattr(model, "peft_config") and not hasattr(model, "get_base_model"):
                raise UsageError(
                    "The model has adapter layers but no PeftModel around it, as after add_adapter or an earlier "
                    "trainer. Pass the PeftModel (such as that trainer's .model), or load the model again."
                )
            self.name, self.config = model.config.name_or_path, model.config
            return
        # An adapter records its base model's name, which must hold from any working directory.
        self.name = str(Path(model).resolve()) if Path(model).is_dir() else str(model)
        with explained("the model", self.name):
            if adapter_file := find_adapter_config_file(self.name, **self._place(self.name).hub_kwargs):
                adapter = json.loads(Path(adapter_file).read_bytes())
                self._base = adapter["base_model_name_or_path"]
                # For an adapter on the hub, a revision is its own.
                if adapter.get("revision") and Path(self.name).is_dir():
                    self._kwargs["revision"] = self._hub_kwargs.setdefault("revision", adapter["revision"])
            self.config = transformers.AutoConfig.from_pretrained(self._base or self.name, **self._hub_kwargs)
        self.config.update({key: value for key, value in self._kwargs.items() if key == "max_position_embeddings"})
        self._dequantizing = dequantizing_arguments(self._base or self.name, self.config)

    def _place(self, name: str) -> Place:
        return Place(name, {key: value for key, value in self._hub_kwargs.items() if key != "trust_remote_code"})

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def has_adapter(self) -> bool:
        return self._base is not None or hasattr(self._loaded, "peft_config")

    @cached_property
    def is_finer_than_bf16(self) -> bool:
        """Whether its stored weights, any adapter aside, have to be rounded at random to keep their training."""
        if self.is_loaded or self.config.dtype != torch.float32:
            return False
        return is_finer_than_bf16(self._place(self._base or self.name).find(WITNESS_FILE, download=True))

    @property
    def folders(self) -> list[Path]:
        """Where its files are, as far as those are local."""
        return [Path(name).resolve() for name in (self.name, self._base) if name and Path(name).is_dir()]

    def tokenizer(self, given: Any = None) -> Any:
        if given is not None and not isinstance(given, str | Path):
            if isinstance(given, transformers.ProcessorMixin):
                self._processor_files = files_of_processor(given)
            return getattr(given, "tokenizer", given)
        name = str(given or self.name)
        if not name:
            raise UsageError("This model has no name to load a tokenizer from. Pass one as processing_class.")
        if self._base and not given and not Path(name, "tokenizer_config.json").exists():
            name = self._base
        with explained("the tokenizer of", name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **self._hub_kwargs)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise UsageError(f"{name!r} holds no tokenizer. Save one there, or pass one as processing_class.")
        return tokenizer

    def processor(self, given: Any = None, settings: Mapping[str, Any] | None = None) -> Processor:
        """What prepares this model's pictures. The first call decides, and has to come before `load`."""
        if self._processor is None:
            names = [str(given) if isinstance(given, str | Path) else "", self.name, self._base or ""]
            loaded = given if isinstance(given, transformers.ProcessorMixin) else None
            self._processor = Processor(self.config, names, self._hub_kwargs, loaded, settings)
            if settings and reads_pictures(self.config):
                self._processor_files = files_of_processor(self._processor.opened)
        return self._processor

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """The causal LM, inside its PEFT wrapper if it has an adapter."""
        model: Any = self._loaded
        if model is None:
            if self.config.is_encoder_decoder:
                raise UsageError(f"{self.name} is an encoder-decoder model; llmrl trains causal language models.")
            arguments = {"dtype": dtype, **self._dequantizing, **self._kwargs}
            is_bf16 = dtype == torch.bfloat16 or arguments["dtype"] in (torch.bfloat16, "bfloat16")
            if rounds_at_random := is_bf16 and self.is_finer_than_bf16:
                arguments["dtype"] = torch.float32
            with explained("the model", self.name):
                model = self._architecture().from_pretrained(self._base or self.name, **arguments)
            if rounds_at_random:
                cast_weights(model, torch.bfloat16, at_random=True)
            # A checkpoint has transformers' own tensor names, and vLLM knows only the family's original ones.
            if Path(self.name, "llmrl_state.json").exists() and not self._base:
                forget_loaded_names(model)
        self._examine(model)
        if self._base:
            model = self._with_adapter(model)
        if len({weight.device for weight in model.parameters()}) > 1:
            raise UsageError("The model is spread over several devices. Load it without device_map.")
        if not model.can_generate():
            raise UsageError(f"{type(model).__name__} is not a causal language model. Use AutoModelForCausalLM.")
        model = with_usable_attention(moved_to(model, device), dtype)
        # Other arguments may change the model on purpose.
        if self._loaded is None and self._kwargs.keys() <= {*_HUB_KEYS, "dtype", "attn_implementation"}:
            check_witness(model, Path(self.name))
        return model

    def _examine(self, model: Any) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        require_known_weights(base)
        _stop_rescaling(base)
        own_files = read_processor_files(self._place(self.name)) if self._base else {}
        record_origin(base, self._place(self._base or self.name), own_files | self._processor_files)
        base.llmrl_processor = self.processor()

    def _architecture(self) -> Any:
        """A multimodal checkpoint keeps its own class, so that what we save has the tensor names that it had."""
        own = getattr(transformers, (self.config.architectures or [""])[0], None)
        if own is None or self.config.get_text_config() is self.config:
            return transformers.AutoModelForCausalLM
        text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), own)
        if self._base and text_only.config_class is type(self.config.get_text_config()):
            # AutoModelForCausalLM opens some of these as their language model alone, with other module names.
            names = {name.removeprefix(PEFT_PREFIX) for name in self._adapter_weights()}
            whole, alone = skeleton(own, self.config), skeleton(text_only, self.config.get_text_config())
            if _modules_named(alone, names) > _modules_named(whole, names):
                return transformers.AutoModelForCausalLM
        return own

    def _adapter_weights(self) -> dict[str, torch.Tensor]:
        return load_peft_weights(self.name, device="cpu", **self._place(self.name).hub_kwargs) if self._base else {}

    def _with_adapter(self, model: Any) -> Any:
        with explained("the adapter", self.name):
            return open_adapter(model, self._place(self.name), self._adapter_weights())

    def load_classifier(self, dtype: torch.dtype, device: torch.device) -> Any:
        """The sequence classifier, with any adapter merged in."""
        model: Any = self._loaded
        if model is None:
            arguments = {"dtype": dtype, "output_loading_info": True, **self._dequantizing, **self._kwargs}
            head = self._adapter_head()
            if head is not None:
                arguments.setdefault("num_labels", head)
            with explained("the reward model", self.name), _quiet():
                model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                    self._base or self.name, **arguments
                )
            if report["missing_keys"] and head is None:
                raise UsageError(
                    f"{self.name} has no trained classification head ({min(report['missing_keys'])} is missing), "
                    "so its scores would be noise. Train one first, for example with TRL's RewardTrainer."
                )
        self._examine(model)
        if self._base:
            model = merge_adapter(self._with_adapter(model))
        if model.can_generate() or model.base_model is model:
            raise UsageError(
                f"A reward model must be a sequence classifier with a trained head, not {type(model).__name__}."
            )
        return with_usable_attention(moved_to(model, device), dtype)

    def _adapter_head(self) -> int | None:
        """The number of labels of a head that is stored with the adapter."""
        weights = self._adapter_weights()
        return next(
            (len(w) for name, w in weights.items() if name.endswith(("score.weight", "classifier.weight"))), None
        )


def _stop_rescaling(model: Any) -> None:
    """Against overflow in fp16, RWKV divides weights in place for inference. Each copy of it would do so again."""
    if not getattr(model.config, "rescale_every", 0):
        return
    if getattr(model.base_model, "layers_are_rescaled", False):
        raise UsageError(
            "This model has already run, and rescaled its weights for inference. Load it again, and give it to llmrl "
            "before calling it."
        )
    model.config.rescale_every = 0


def _modules_named(model: Any, weight_names: set[str]) -> int:
    """How many of the model's modules these weights lie in."""
    paths = {name.rsplit(".", depth)[0] for name in weight_names for depth in range(1, name.count(".") + 1)}
    return len(paths & dict(model.named_modules()).keys())


def without_wrapper(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper, adapters included."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UsageError("Prompt-learning adapters are not supported. Use LoRA or another adapter on the weights.")
    return model.get_base_model()
