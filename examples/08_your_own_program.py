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
# Each agent's worked examples.
ROUTED = {
    "Order 31. I want my money back. Room 70.": "billing",
    "Where is my package? Room 12. Order 58.": "shipping",
    "Room 45. Order 26. The screen is cracked.": "repairs",
    "It makes a strange noise. Order 84. Room 19.": "repairs",
    "Order 67. Room 93. It is still in transit.": "shipping",
    "Room 52. Why did you bill me again? Order 40.": "billing",
}
FOUND = {"Room 45. Order 26. The screen is cracked.": "26"}


def make_ticket(seed):
    """A ticket, with the team and the order number that it should get."""
    rng = random.Random(seed)
    team, (order, room) = rng.choice(list(PROBLEMS)), rng.sample(range(10, 100), 2)
    problem = rng.choice(PROBLEMS[team]).format(rng.choice(ITEMS))
    return " ".join(rng.sample([problem, f"Order {order}.", f"Room {room}."], 3)), team, str(order)


def ask(client, system, examples, ticket):
    messages = [{"role": "system", "content": system}]
    for question, answer in examples.items():
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    messages.append({"role": "user", "content": ticket})
    reply = client.chat.completions.create(model="desk", messages=messages)
    return reply.choices[0].message.content.strip().lower()


def help_desk(client, seed):
    ticket, team, order = make_ticket(seed)
    routed = ask(client, "Name the ticket's team: billing, shipping or repairs.", ROUTED, ticket)
    chosen = routed if routed in PROBLEMS else "support"
    found = ask(client, f"You work in {chosen}. Give the ticket's order number.", FOUND, ticket)
    right = [routed == team, found == order]
    return {"reward": sum(right) / 2, "success": all(right)}


if __name__ == "__main__":
    print(json.dumps(help_desk(OpenAI(), int(os.environ["ACTPRM_SEED"]))))
