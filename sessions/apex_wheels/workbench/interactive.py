"""Starting a person's own shell so that its startup files cannot put another Python before the cell's."""

import os
import shlex
import shutil
from pathlib import Path

from apex_wheels.system.workspace import write_atomic
from apex_wheels.workbench.shell import Shell

_ZSHENV = """\
{restore}
[ ! -f "${{ZDOTDIR:-$HOME}}/.zshenv" ] || . "${{ZDOTDIR:-$HOME}}/.zshenv"
_own_zdotdir=${{ZDOTDIR:-$HOME}} ZDOTDIR={folder}
"""
_ZSHRC = 'ZDOTDIR=$_own_zdotdir\n[ ! -f "$ZDOTDIR/.zshrc" ] || . "$ZDOTDIR/.zshrc"\n'
_BASHRC = "[ ! -f ~/.bashrc ] || . ~/.bashrc\n"


def own_shell(shell: Shell) -> list[str]:
    """Return the command that opens the shell. Shells other than bash and zsh only inherit the variables."""
    program = os.environ.get("SHELL") or shutil.which("bash") or "sh"
    folder = shell.folder / "startup"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in shell.variables.items() if name != "PATH"]
    first = os.pathsep.join(shell.variables["PATH"].split(os.pathsep)[:2])  # the environment's and the SDK's
    exports = "\n".join([*lines, f'export PATH={shlex.quote(first)}:"$PATH"', 'PS1="($APEX_WHEELS_CELL) $PS1"\n'])
    if Path(program).name == "bash":
        write_atomic(folder / "bashrc", os.fsencode(_BASHRC + exports))
        return [program, "--rcfile", str(folder / "bashrc")]
    if Path(program).name == "zsh":
        restore = f"ZDOTDIR={shlex.quote(os.environ['ZDOTDIR'])}" if "ZDOTDIR" in os.environ else "unset ZDOTDIR"
        write_atomic(folder / ".zshenv", os.fsencode(_ZSHENV.format(restore=restore, folder=shlex.quote(str(folder)))))
        write_atomic(folder / ".zshrc", os.fsencode(_ZSHRC + exports))
        return ["env", f"ZDOTDIR={folder}", program]
    return [program]
