"""Follows a page of the manual as its reader would, in the current folder: `python tests/follow.py docs/tutorial.md`.

It needs only the standard library, so it also checks an installed wheel.

| Block | What is done |
| --- | --- |
| `python`, whose first line is a file's name in a comment, such as `# train.py`; also `yaml` | saved as that file |
| any other `python` | run, with the variables of the earlier blocks. A `text` block right after it is its output. |
| `console` | the command after `$` is run in a shell, and the other lines are its output |
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(python|yaml|console)\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]\d+)?( (ms|s|min|KiB|MiB)\b)?")


def outline(line):
    """A line without what differs between machines: its numbers, and the widths of a table's columns."""
    return " ".join(re.sub(r"--+", "--", NUMBER.sub(" N ", line)).split())


def check(shown, printed):
    """Each line that is shown must be printed, in that order. `...` stands for lines that the page leaves out."""
    lines = map(outline, printed.splitlines())
    for line in shown.splitlines():
        if line != "..." and outline(line) not in lines:
            raise AssertionError(f"The page shows\n{line}\nand the output was\n{printed}")


def in_shell(command, shown):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    result = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True, timeout=300)
    was_killed = result.returncode in (-9, 137) and shown.endswith("Killed\n")
    if result.returncode and not was_killed:
        raise AssertionError(f"{command} ended with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout + "Killed\n" * was_killed  # an interactive shell prints that word


def follow(page):
    """Gives the variables that the page leaves, and each step's output."""
    names, outputs, own_modules = {}, [], []
    sys.path.insert(0, folder := os.getcwd())
    try:
        for language, code, shown in BLOCK.findall(page.read_text()):
            if language == "console":
                command, shown = code.removeprefix("$ ").split("\n", 1)
                printed = in_shell(command, shown)
            elif file := FILE_NAME.match(code):
                Path(file[1]).write_text(code)
                own_modules.append(Path(file[1]).stem)
                continue
            else:
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(compile(code, page.name, "exec"), names)
                printed = output.getvalue()
            check(shown, printed)
            outputs.append(printed)
    finally:
        sys.path.remove(folder)
        for name in own_modules:
            sys.modules.pop(name, None)
    return names, outputs


if __name__ == "__main__":
    print(*follow(Path(sys.argv[1]))[1], sep="\n")
