"""The command line. Commands import PyTorch only once they run, so that `--help` answers at once."""

from uniperceiver.cli.main import main as main
