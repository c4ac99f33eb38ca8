"""The game of doors.py as a plain program on OpenAI's client, which knows nothing of llmrl."""

import random
import re

from openai import AsyncOpenAI

_ANIMALS = ("tiger", "lion", "wolf", "bear", "snake", "dragon")
# Making a client takes longer than a call does, so the episodes share one and its connections.
_CLIENT = AsyncOpenAI(api_key="set for each episode")


async def play(seed, base_url, api_key, model):
    draw, client = random.Random(seed), _CLIENT.with_options(base_url=base_url, api_key=api_key)
    (deadly, safe), animal = draw.sample(("red", "blue"), 2), draw.choice(_ANIMALS)
    messages = [{"role": "system", "content": "Answer briefly."}]

    async def words_after(text):
        messages.append({"role": "user", "content": text})
        reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=6)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return set(re.findall(r"[a-z]+", messages[-1]["content"].lower()))

    knocked = "knock" in await words_after("There is a red door and a blue door. Say knock.")
    opened = await words_after(f"A {animal} is behind the {deadly} door. Which door do you open?")
    return (opened & {deadly, safe} == {safe}) + 0.2 * knocked
