"""Writes the tutorial's data: customers' messages, each with an order number among other numbers.

python recipes/make_orders.py orders.csv
"""

import csv
import random
import sys

_ORDER = ("Order {} has not arrived.", "Please cancel order {}.", "Where is order {}?", "My order number is {}.")
_OTHER = ("I paid {} euros.", "I live at {} Mill Road.", "Call extension {}.", "My member number is {}.")


def row(draw):
    order, other = draw.sample(range(100, 1000), 2)
    sentences = [draw.choice(_ORDER).format(order), draw.choice(_OTHER).format(other)]
    return " ".join(draw.sample(sentences, 2)), order


if __name__ == "__main__":
    draw = random.Random(0)
    with open(sys.argv[1], "w", newline="") as file:
        csv.writer(file).writerows([("message", "order"), *(row(draw) for _ in range(1000))])
