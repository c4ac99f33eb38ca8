"""A peer's side of a `generate` workload: run_generator.py WORKLOAD STEPS (vllm | vllm-eager | transformers) DTYPE"""

import sys
from functools import partial

from meter import Meter, report
from workloads import WORKLOADS, rows


def vllm(workload, dtype, eager):
    from vllm import LLM, SamplingParams

    engine = LLM(workload.model, dtype=dtype, max_model_len=1024, enforce_eager=eager)
    # A trainer needs the sampled tokens' log-probabilities, and can decode their text itself.
    sampling = SamplingParams(n=workload.generations, max_tokens=workload.max_tokens, logprobs=0, detokenize=False)

    def step(prompts):
        # In training the weights change between rollouts, so nothing cached carries over.
        engine.reset_prefix_cache()
        requests = engine.chat(prompts, sampling, use_tqdm=False)
        return sum(len(reply.token_ids) for request in requests for reply in request.outputs)

    return step


def transformers(workload, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype)

    def step(prompts):
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            num_return_sequences=workload.generations,
            max_new_tokens=workload.max_tokens,
        )
        stops = (ids[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id).int()
        return int((stops.cumsum(1) - stops == 0).sum())

    return step


PEERS = {"vllm": partial(vllm, eager=False), "vllm-eager": partial(vllm, eager=True), "transformers": transformers}

if __name__ == "__main__":
    meter = Meter()
    workload, steps = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    step, prompts = PEERS[sys.argv[3]](workload, sys.argv[4]), [row["prompt"] for row in rows(workload, steps)]
    meter.mark()
    for start in range(0, len(prompts), workload.prompts):
        meter.tokens += step(prompts[start : start + workload.prompts])
        meter.mark()
    report(meter.result())
