"""Plans a call from dtypes and shapes alone, and runs it on a back end."""

from app.engine.execution import execute
from app.engine.planning import Call, Plan, plan

__all__ = ["Call", "Plan", "execute", "plan"]
