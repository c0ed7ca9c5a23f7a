"""A home-made tool loop on Chat Completions."""

import json
import os

from openai import OpenAI

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]

client, messages = OpenAI(), [{"role": "user", "content": os.environ["ACTPRM_TASK"]}]
for _ in range(2):
    reply = client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS)
    messages.append(message := reply.choices[0].message)
    for call in message.tool_calls or ():
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "A door."})
    if not message.tool_calls:
        messages.append({"role": "user", "content": "Sure?"})
print(json.dumps({"reward": len(message.content) / 10, "success": "door" in message.content}))
