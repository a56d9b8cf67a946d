"""Plans a call of an op or a graph from dtypes and shapes alone, and runs it on a back end."""

from app.engine.execution import execute
from app.engine.graph import Call, Graph, Late, Node, Number, Slot
from app.engine.planning import Plan, plan

__all__ = ["Call", "Graph", "Late", "Node", "Number", "Plan", "Slot", "execute", "plan"]
