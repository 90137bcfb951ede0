"""Takes the commands and programs from a page of the manual, and runs them."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
INSTALLS = r"(pip|uv) "
NOT_RUN = {
    r"docker ": "It needs a container engine. tests/deploy checks the files.",
    r"kubectl ": "It needs a cluster. tests/deploy checks the files.",
    r"make ": "It sets up an environment, and runs the tests or the benchmarks.",
    INSTALLS: "tests/packaging runs it, in an environment of its own.",
}
"""How a line of shell starts that no page's run includes, and why."""
RUN = ("sh", "python", "text")
SHOWN = ("", "c", "cpp", "csv", "json", "log", "toml")
"""Such a block holds a format, a declaration, a drawing or some output."""
_BUDGET = re.compile(r'(?:(?<=--trials )|(?<=trials=)|(?<="trials": ))\d+')


def fenced(name):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[name].read_text(), re.S | re.M)


def blocks(name):
    """Each block that is run, with its language. Text that starts with a command is shell."""
    return [("sh" if code.startswith("tunefarm ") else marked, code) for marked, code in fenced(name) if marked in RUN]


def shell_lines(name):
    return [line for language, code in blocks(name) if language == "sh" for line in code.splitlines()]


def is_run(line):
    return not any(re.match(start, line) for start in NOT_RUN)


class Page:
    """It keeps the blocks that no test has taken yet. Every budget in them is cut to two trials."""

    def __init__(self, name):
        self.left = [(language, _BUDGET.sub("2", code)) for language, code in blocks(name)]

    def replace(self, replacements):
        """Fills in placeholders, or makes sizes smaller. Each text must be on the page."""
        for old, new in replacements.items():
            assert any(old in code for _, code in self.left), f"no block has {old!r}"
            self.left = [(language, code.replace(old, str(new))) for language, code in self.left]

    def take(self, language, count=None):
        taken = [block for block in self.left if block[0] == language][:count]
        for block in taken:
            self.left.remove(block)
        return [code for _, code in taken]

    def run_shell(self, before="", after=""):
        """Runs all of the commands in one shell, and returns what they printed."""
        lines = filter(is_run, "".join(self.take("sh")).splitlines())
        script = "\n".join([f". {Path(__file__).with_name('terminal.sh')}", before, *lines, after])
        with tempfile.TemporaryDirectory() as logs:
            command = ["timeout", "400", "bash", "-c", script, "-", Path(sys.executable).with_name("tunefarm"), logs]
            return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def run_python(self, count=None, **given):
        """Runs the next programs, or all, in this process, and returns their variables."""
        for program in self.take("python", count):
            exec(program, given)
        return given
