"""Counting the shapes of one colour in generated pictures.

`python recipes/shapes.py runs/shapes_grpo/final` scores a model in plain transformers, with and without the pictures.
"""

import random
import re
import sys
from collections import Counter

from PIL import Image, ImageDraw

COLOURS = ("red", "blue", "green")
MOST = 4


def _row(seed):
    """Each count from 0 to MOST is equally likely, whatever the question and however many shapes there are in all."""
    draw = random.Random(seed)
    count, (asked, *others) = seed % (MOST + 1), draw.sample(COLOURS, len(COLOURS))
    colours = [asked] * count + draw.choices(others, k=draw.randint(MOST + 1, MOST + 2) - count)
    image = Image.new("RGB", (240, 240), "white")
    pen = ImageDraw.Draw(image)
    for colour, cell in zip(colours, draw.sample(range(9), len(colours))):
        x, y = (80 * place + draw.randint(4, 24) for place in divmod(cell, 3))
        draw.choice([pen.ellipse, pen.rectangle])((x, y, x + 52, y + 52), fill=colour)
    return {"prompt": f"How many {asked} shapes are there? Answer with a number.", "image": image, "count": count}


def training():
    return [_row(seed) for seed in range(1000, 1240)]


def held_out():
    return [_row(seed) for seed in range(100)]


def correct(texts, count):
    return [float(re.findall(r"\d+", text) == [str(answer)]) for text, answer in zip(texts, count)]


def score(folder):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    rows = held_out()

    def reply(question, image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    images = [row["image"] for row in rows]
    for name, shown in (("their own", images), ("shuffled", random.Random(0).sample(images, len(images)))):
        texts = [reply(row["prompt"], image) for row, image in zip(rows, shown)]
        print(f"With {name} pictures: {sum(correct(texts, [row['count'] for row in rows])) / len(rows):.0%}")
    # The commonest answer to each question, chosen with hindsight.
    answers = Counter((row["prompt"], row["count"]) for row in rows)
    best = {question: times for (question, _), times in sorted(answers.items(), key=lambda item: item[1])}
    print(f"The best that ignoring the pictures could score: {sum(best.values()) / len(rows):.0%}")


if __name__ == "__main__":
    score(sys.argv[1])
