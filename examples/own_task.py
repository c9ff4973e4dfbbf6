"""A task of your own: python -m kvlab runner=tasks 'tasks.names=[examples/own_task.py:Orders]'"""

import random
from dataclasses import dataclass

import kvlab


@dataclass(frozen=True)
class Orders(kvlab.Task):
    """The total of one order in a list of them."""

    name = "orders"
    digits: int = 4

    def write(self, size: int, questions: int, rng: random.Random) -> kvlab.Prompt:
        totals = {order: rng.randrange(10 ** (self.digits - 1), 10**self.digits) for order in range(1000, 1000 + size)}
        context = "".join(f"Order {order} came to ${total}.\n" for order, total in totals.items())
        asked = [
            kvlab.Question(f"What did order {order} come to?", [str(totals[order])], cue=f"Order {order} came to")
            for order in rng.sample(list(totals), min(questions, size))
        ]
        return kvlab.Prompt(context, asked)
