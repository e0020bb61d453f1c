"""Prints the benchmarks' verdicts on their targets, and writes their tables into the docs."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


class Targets:
    """Compares figures with their targets, and prints a verdict for each."""

    def __init__(self):
        self.missed = []

    def _judge(self, met, what, figure, limit):
        print(f"{'ok' if met else 'MISSED':7}{what}: {figure:.2f} ({limit})")
        if not met:
            self.missed.append(f"{what}: {figure:.2f}, where the target is {limit}")

    def at_least(self, what, figure, limit):
        self._judge(figure >= limit, what, figure, f"at least {limit}")

    def at_most(self, what, figure, limit):
        self._judge(figure <= limit, what, figure, f"at most {limit}")

    def finish(self):
        """Prints the missed targets again, and exits with status 1 if there are any."""
        for one in self.missed:
            print(f"MISSED {one}")
        sys.exit(bool(self.missed))


def table(header, rows):
    """Returns a Markdown table, with the figures aligned to the right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figure(value):
    """Formats a number to about three significant digits, keeping all digits before the point."""
    return f"{value:,.{0 if value >= 99.5 else 1 if value >= 9.95 else 2}f}"


def publish(page, name, text):
    """Replaces what stands between <!-- NAME --> and <!-- end --> in a page of the docs."""
    path = DOCS / page
    pattern = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    content, count = re.subn(pattern, lambda _: f"\n{text}\n\n", path.read_text(), count=1)
    assert count == 1, f"{path} has no place for {name}"
    path.write_text(content)
    print(f"\n{text}\n")
