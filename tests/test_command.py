"""The command as a whole."""

import sys

from support import run, shardmill


def test_bash_completes_commands_and_flags(tmp_path):
    (tmp_path / "script").write_text(shardmill("completions", "bash").stdout)

    def completed(*words):
        complete = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))'
        complete += '; _shardmill shardmill "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"'
        return run(
            ["bash", "-c", complete, tmp_path / "script", "shardmill", *words]
        ).stdout.split()

    assert completed("rep") == ["report", "replay"]
    assert completed("ckpt", "prune", "--keep") == ["--keep-last", "--keep-every"]


def test_help_ends_with_examples():
    assert "Examples:\n  shardmill ckpt pin " in shardmill("ckpt", "pin", "--help").stdout


def test_the_package_loads_no_torch():
    names = "import shardmill, sys; shardmill.Run, shardmill.Loader; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", names]).stdout == "False\n"
