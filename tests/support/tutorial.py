import re

from support.programs import ROOT


def blocks():
    """Each block of code in the tutorial, after its language."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE | re.DOTALL)
