"""Two openai-agents with a handoff, streamed over the Responses API."""

import asyncio
import json
import os

from agents import Agent, Runner, function_tool, set_tracing_disabled


@function_tool
def look() -> str:
    """Look around."""
    return "A door."


async def main():
    set_tracing_disabled(True)
    scout = Agent(name="scout", instructions="You scout.", tools=[look])
    triage = Agent(name="triage", instructions="You delegate.", handoffs=[scout])
    result = Runner.run_streamed(triage, os.environ["ACTPRM_TASK"])
    async for _ in result.stream_events():
        pass
    answer = result.final_output
    print(json.dumps({"reward": len(answer) / 10, "success": "door" in answer}))


asyncio.run(main())
