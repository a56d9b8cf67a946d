"""A small compiler, from a call of an op or a program to kernels on a back end.

program -> decompose -> differentiate -> simplify -> fuse -> schedule -> execution
"""

from app.engine.calls import Call
from app.engine.execution import execute
from app.engine.planning import Outline, Plan, plan
from app.engine.profiling import profiled
from app.engine.program import Program, ProgramHeader

__all__ = ["Call", "Outline", "Plan", "Program", "ProgramHeader", "execute", "plan", "profiled"]
