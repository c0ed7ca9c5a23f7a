"""A help desk of two agents, written with the ``openai`` package alone. docs/programs.md trains it.

The first agent routes a ticket to a team. That team's agent, which has a system prompt of its own,
finds the order number. The last line of output is the reward.

    actprm eval program:examples/08_your_own_program.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import os
import random

from openai import OpenAI

ITEMS = ["lamp", "kettle", "drill", "radio", "printer", "fan", "toaster", "camera", "watch", "oven"]
PROBLEMS = {
    "billing": [
        "I was charged twice for my {}.",
        "The price of the {} was too high.",
        "Please send an invoice for the {}.",
        "My card payment for the {} failed.",
        "The discount on my {} is missing.",
    ],
    "shipping": [
        "My {} has not arrived.",
        "The courier lost my {}.",
        "When will the {} be delivered?",
        "The {} went to the wrong address.",
        "The parcel with my {} is late.",
    ],
    "repairs": [
        "My {} is broken.",
        "The {} will not turn on.",
        "Smoke comes out of my {}.",
        "The {} stopped working.",
        "Can you fix my {}?",
    ],
}


def make_ticket(seed):
    """A ticket, with the team and the order number that it should get."""
    rng = random.Random(seed)
    team, (order, room) = rng.choice(list(PROBLEMS)), rng.sample(range(10, 100), 2)
    problem = rng.choice(PROBLEMS[team]).format(rng.choice(ITEMS))
    return " ".join(rng.sample([problem, f"Order {order}.", f"Room {room}."], 3)), team, str(order)


def ask(client, system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    reply = client.chat.completions.create(model="desk", messages=messages)
    return reply.choices[0].message.content.strip().lower()


def help_desk(client, seed):
    ticket, team, order = make_ticket(seed)
    routed = ask(client, "You route tickets.", f"{ticket}\nOne word: billing, shipping or repairs?")
    chosen = next((name for name in PROBLEMS if name in routed), "support")
    found = ask(client, f"You work in {chosen}.", f"{ticket}\nWhich order? Give only the number.")
    right = [chosen == team, "".join(filter(str.isdigit, found)) == order]
    return {"reward": sum(right) / 2, "success": all(right)}


if __name__ == "__main__":
    print(json.dumps(help_desk(OpenAI(), int(os.environ["ACTPRM_SEED"]))))
