"""What the command says of itself."""

import re
import shlex
import sys

import pytest

from backend.support import BACKEND, cli, run
from torch_ext_build.cli.parser import parse
from torch_ext_build.spec.archs import named_archs
from torch_ext_build.spec.settings import DECLARATIONS

COMMANDS = "install repair wheel wheelhouse merge check run plan toolkit cache settings"


@pytest.mark.parametrize("command", ["", *COMMANDS.split()])
def test_each_help_has_examples_that_parse_and_leads_to_the_settings(command):
    text = cli(*command.split(), "--help").stdout
    examples = re.findall(r"(?m)^  torch-ext-build (?!.*--help)(.*)", text)
    assert examples and "`torch-ext-build settings`" in text
    assert all(parse(shlex.split(each)).command.startswith(command) for each in examples)


def test_settings_lists_them_all():
    assert re.findall(r"(?m)^([a-z-]+)  ", cli("settings").stdout) == list(DECLARATIONS)


def test_help_imports_nothing_of_a_build():
    words = [sys.executable, "-X", "importtime", "-m", "torch_ext_build", "install", "--help"]
    imported = run(*words, env={"PYTHONPATH": BACKEND}).stderr
    assert "cli.parser" in imported and not re.search(r"\.(builder|probe)|packaging", imported)


@pytest.mark.parametrize(
    ("words", "archs"),
    [
        ("--archs H100", "9.0"),
        ("-C torch.archs=gb200+PTX", "10.0+PTX"),
        ("--archs=A100,L40S --archs 9.0a", "8.0 8.9 9.0a"),
    ],
)
def test_gpus_are_named_by_an_option_or_a_setting(words, archs):
    text = parse(["install", "ops==1", *words.split(), "more==1"]).config["torch.archs"]
    assert " ".join(map(str, named_archs(text))) == archs


def test_the_setting_without_its_prefix_gets_its_spelling():
    assert "Did you mean -C torch.archs?" in cli("plan", "-Carchs=H100", status=2).stderr


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["plan", "--archs", ""], "--archs is empty"),
        (["plan", "--archs", "8.0", "9.0"], "--archs 8.0,9.0"),
        (["install", "--archs", "H100", "A100", "ops==1"], "--archs H100,A100"),
    ],
)
def test_a_list_of_gpus_that_the_shell_has_broken_is_refused(words, cure):
    assert cure in cli(*words, status=2).stderr


def test_the_oldest_gpu_may_be_named_too():
    cli("plan", "-Ctorch.min-arch=A100")
