"""`python -m attn run`: an unchanged program, with attn in the place of xformers and FlashAttention."""

import argparse
import os
import subprocess
import sys
from typing import NoReturn

from attn.integrations._alias import site_of


def run(argv: list[str]) -> NoReturn:
    """Becomes the program, in which, as in those that it starts, importing a library installs its alias.

    It takes a new interpreter, since this one has imported torch, and programs set torch's variables before they do.
    """
    parser = argparse.ArgumentParser(
        prog="python -m attn run",
        usage="%(prog)s [options] [-m] program [arguments ...]",
        description="Run an unchanged program with attn in the place of xformers and FlashAttention.",
        allow_abbrev=False,
    )
    parser.add_argument("--sdpa", action="store_true", help="also run torch's scaled_dot_product_attention on attn")
    parser.add_argument("--no-flash-attn", action="store_true", help="do not stand in for FlashAttention, 2 or 3")
    parser.add_argument("--no-flash-attn-3", action="store_true", help="do not stand in for FlashAttention-3")
    parser.add_argument("-m", action="store_true", help="the program is a module, as with python -m")
    parser.add_argument("program", help="a script, or with -m a module")
    # Whatever follows the program is its own, `--` and `--help` included.
    own = next((place + 1 for place, word in enumerate(argv) if not word.startswith("-")), len(argv))
    options = parser.parse_args(argv[:own])
    if not options.m and not os.path.exists(options.program):
        parser.error(f"there is no script {options.program!r}")
    if sys.flags.ignore_environment:
        parser.error("python's -E and -I ignore PYTHONPATH, which carries the alias: leave them out, or call install()")
    if options.sdpa and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        parser.error("--sdpa is a plugin of torch's, and TORCH_DEVICE_BACKEND_AUTOLOAD turns those off: unset it")

    offered = {
        site_of("sdpa"): options.sdpa,
        site_of("xformers"): True,
        site_of("flash_attn"): not options.no_flash_attn,
        site_of("flash_attn_3"): not (options.no_flash_attn or options.no_flash_attn_3),
    }
    environment = os.environ | {"PYTHONPATH": _python_path(offered)}
    command = [sys.executable, *_interpreter_options(), *(["-m"] if options.m else []), options.program, *argv[own:]]
    if os.name == "nt":  # whose exec does not wait
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _python_path(offered: dict[str, bool]) -> str:
    """An outer `run` may have put a directory there that this one withholds."""
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.pathsep.join([*filter(offered.get, offered), *(entry for entry in inherited if entry not in offered)])


def _interpreter_options() -> list[str]:
    """What stands before `-m attn`, such as `-u`."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return words[:-2] if words[-2:] == ["-m", "attn"] else []
