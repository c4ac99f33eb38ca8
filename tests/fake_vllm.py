"""A stand-in for vLLM 0.36 on loopback. It runs a tiny model's own forward pass, and has vLLM's defaults and limits."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.tiny import make_tokenizer

# Loading a model changes torch's global state, so all servers take turns.
_ENGINE = threading.Lock()


class Failure(Exception):
    """Answers with this status and message or, without them, hangs up."""


class FakeVllm:
    """`before` and `after` are called with each request's path and body, around its work. They may raise `Failure`."""

    def __init__(self, model, *, context=256, max_lora_rank=16, logprobs_mode="processed_logprobs", defaults=None):
        self._first_model, self._tokenizer = model, make_tokenizer()
        self.context, self.max_lora_rank, self.logprobs_mode = context, max_lora_rank, logprobs_mode
        self.defaults = {"temperature": 1.0, "top_k": 0, "max_new_tokens": context, **(defaults or {})}
        self.before = self.after = lambda path, body: None
        self.sees_files = self.applies_weights = True
        self.names_weights = True  # in each answer, unlike vLLM 0.32
        self.max_loras, self.running = 3, threading.Event()
        self.running.set()
        self.requests, self.connections = [], []
        self.restart()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def restart(self):
        self.model, self.adapters, self.label, self._last_adapter = self._first_model, {}, "default", None

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, path):
        return [body for asked, body in self.requests if asked == path]

    @property
    def rollout_bodies(self):
        return [body for body in self.bodies("/v1/completions") if "stop_token_ids" in body]

    def answer(self, path, body):
        self.requests.append((path, body))
        self.before(path, body)
        assert path != "/v1/completions" or self.running.wait(60)
        with _ENGINE, torch.no_grad():
            answer = getattr(self, f"_{path.rpartition('/')[2]}")(**body)
        self.after(path, body)
        return answer

    def _server_info(self, config_format):
        model = {"dtype": str(self.model.dtype), "quantization": None, "max_model_len": self.context}
        lora = self.max_lora_rank and {"max_lora_rank": self.max_lora_rank, "max_loras": self.max_loras}
        return {
            "vllm_config": {"model_config": {**model, "logprobs_mode": self.logprobs_mode}, "lora_config": lora},
            "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True},
        }

    def _models(self):
        return {"data": [{"id": "base", "parent": None}, *({"id": name, "parent": "base"} for name in self.adapters)]}

    def _weight_info(self):
        return {"weight_version": self.label}

    def _update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True}

    def _pause(self, mode, clear_cache):
        assert (mode, clear_cache) == ("keep", "true")
        self.running.clear()
        return {"status": "paused"}

    def _resume(self):
        self.running.set()
        return {"status": "resumed"}

    def _sees(self, folder):
        return self.sees_files and Path(folder).is_absolute() and any(Path(folder).glob("*.safetensors"))

    def _load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Failure(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not self._sees(lora_path):
            raise Failure(404, f"Loading lora {lora_name} failed: No adapter found for <path>")
        if self.applies_weights:
            base = copy.deepcopy(self.model)
            self._last_adapter = PeftModel.from_pretrained(base, lora_path, autocast_adapter_dtype=False)
        self.adapters[lora_name] = self._last_adapter
        return "Success"

    def _unload_lora_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Failure(404, f"The lora adapter '{lora_name}' cannot be found.")
        return "Success"

    def _collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        if not kwargs.get("is_checkpoint_format", True):
            if not self._sees(kwargs["weights_path"]):
                raise Failure(500, "Repo id must be in the form 'repo_name' or 'namespace/repo_name'")
        elif self.applies_weights:
            assert not self.running.is_set(), "a GPU has no room for a reload unless it is paused"
            old, self.model = self.model, None  # vLLM does not survive a failure from here on
            assert self._sees(kwargs["weights_path"])
            model = copy.deepcopy(old)
            model.load_state_dict(load_file(Path(kwargs["weights_path"], "model.safetensors")))
            self.model = model
        return {"results": [None]}

    def _completions(self, prompt, max_tokens, model=None, prompt_logprobs=None, **options):
        if model is not None and model not in self.adapters:
            raise Failure(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.context or len(options.get("stop", ())) > 4:
            raise Failure(400, "The request is over a limit.")
        network = self.adapters.get(model, self.model)
        is_named = self.names_weights and options.get("return_weight_versions")
        choice = {"weight_versions": [{"version": self.label, "start": 0}]} if is_named else {}
        if prompt_logprobs is None:
            return {"choices": [choice | self._generate(network, prompt, max_tokens, self.defaults | options)]}
        rows = network(input_ids=torch.tensor([prompt])).logits[0].float().log_softmax(-1)
        scores = [{token: {"logprob": float(row[token])}} for row, token in zip(rows, prompt[1:])]
        return {"choices": [choice | {"prompt_logprobs": [None, *scores]}]}

    def _generate(self, network, prompt, max_tokens, options):
        stops = {*options.get("stop_token_ids", ())}
        if not options.get("ignore_eos"):
            stops.update(self._first_model.generation_config.eos_token_id)
        generator = torch.Generator().manual_seed(options["seed"])
        ids, logprobs = [], []
        while len(ids) < min(max_tokens, options["max_new_tokens"]):
            logits = network(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].float()
            if options["top_k"]:
                logits[logits < logits.topk(options["top_k"]).values[-1]] = -torch.inf
            scores = (logits / (options["temperature"] or 1)).log_softmax(-1)
            token = scores.exp().multinomial(1, generator=generator) if options["temperature"] else scores.argmax()
            ids.append(int(token))
            logprobs.append(float(scores[token]))
            text = self._tokenizer.decode(ids, skip_special_tokens=options.get("skip_special_tokens", True))
            if ids[-1] in stops or any(stop in text for stop in options.get("stop", ())):
                break
        return {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.server.fake.connections.append(self.connection)

    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path, _, query = self.path.partition("?")
        try:
            status, answer = 200, self.server.fake.answer(path, body | dict(parse_qsl(query)))
        except Failure as failure:
            if not failure.args:
                self.close_connection = True
                return
            status, answer = failure.args[0], {"error": {"message": failure.args[1]}}
        except Exception as error:
            status, answer = 500, {"error": {"message": repr(error)}}
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        if status == 307:
            self.send_header("Location", answer["error"]["message"])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
