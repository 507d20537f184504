from tests.cli.fixtures import run_cli, survey

__all__ = ["run_cli", "survey"]
