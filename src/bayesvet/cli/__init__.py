"""The `bayesvet` command."""

from bayesvet.cli.process import main as main
