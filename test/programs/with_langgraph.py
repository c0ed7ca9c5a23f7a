"""A LangGraph graph of a model and its tools."""

import json
import os

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def look() -> str:
    """Look around."""
    return "A door."


model = ChatOpenAI(model="gpt").bind_tools([look])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([look]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
final = graph.compile().invoke({"messages": [("user", os.environ["ACTPRM_TASK"])]})
answer = final["messages"][-1].content
print(json.dumps({"reward": len(answer) / 10, "success": "door" in answer}))
