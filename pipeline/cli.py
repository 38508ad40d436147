"""`arriero COMMAND …` is `python -m pipeline.COMMAND …`, and works beside a user's pipeline.py."""

import argparse
import importlib
import sys

COMMANDS = ("run", "plan", "status", "report", "export", "doctor")


def main() -> int:
    parser = argparse.ArgumentParser("arriero", description="Offline batch LLM inference.")
    parser.add_argument("command", choices=COMMANDS, help="see arriero COMMAND --help")
    command = parser.parse_args(sys.argv[1:2]).command
    return importlib.import_module(f"pipeline.{command}").main(sys.argv[2:], f"arriero {command}")
