"""Inputs with known answers: the faults that other libraries have had, and corners of the API.

Every file here has `CASES`, which run on every back end and over HTTP.
"""

from tests.support import modules_of

CASES = {
    f"{module.__name__.rpartition('.')[2]}: {name}": case
    for module in modules_of(__name__)
    for name, case in module.CASES.items()
}
