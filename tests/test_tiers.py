"""Which tests a run selects, and which slow groups CI chooses, on scratch projects."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import slow_groups
from jobs import ROOT, TESTS
from slow_groups import COMMITS, GROUPS, SECONDS, SHARED, affects, choose

SUITE = """
import pytest

def test_quick(): pass

@pytest.mark.slow("mpi")
def test_mpi(): pass

@pytest.mark.cuda
@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.slow("fuzz"))])
def test_cases(n): pass
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)

    def run(*arguments):
        env = os.environ | {"PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "tiers", "-rp", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("arguments", "passed", "left_out"),
    [
        ("", "cases[1] quick", "2 (fuzz 1, mpi 1)"),
        ("-p xdist -n 1", "cases[1] quick", "2 (fuzz 1, mpi 1)"),
        ("--slow keras,mpi", "cases[1] mpi quick", "1 (fuzz 1)"),
        ("--all", "cases[1] cases[2] mpi quick", None),
        ("test_it.py::test_mpi test_it.py::test_cases[2]", "cases[2] mpi", None),
        ("-m cuda", "cases[1] cases[2]", None),
    ],
)
def test_slow_tests_run_only_when_asked_for_and_the_rest_are_counted(
    run_pytest, arguments, passed, left_out
):
    output = run_pytest(*arguments.split()).stdout
    assert sorted(re.findall(r"PASSED test_it.py::test_(\S+)", output)) == passed.split()
    assert re.findall(r"left out: (\d+ \(.*\))", output) == ([left_out] if left_out else [])
    assert "skipped" not in output


def test_an_unknown_group_is_an_error_as_an_option_and_as_a_marker(run_pytest, tmp_path):
    as_an_option = run_pytest("--slow", "mpi,nope")
    (tmp_path / "test_it.py").write_text(SUITE.replace('"mpi"', '"nope"'))
    for done in (as_an_option, run_pytest()):
        assert done.returncode == pytest.ExitCode.USAGE_ERROR
        assert "'nope'" in done.stderr


def git(*arguments, text=None):
    subprocess.run(["git", *arguments], input=text, text=True, check=True, capture_output=True)


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Makes a repository with a commit for each path, so many seconds apart, and enters it."""

    def make(paths, seconds_apart=SECONDS):
        monkeypatch.chdir(tmp_path)
        git("init", "--initial-branch=main")
        old = [(0, "LICENSE")] + [(1, "README.md")] * COMMITS
        new = [(9 * SECONDS + i * seconds_apart, path) for i, path in enumerate(paths)]
        stream = "".join(
            f"commit refs/heads/main\ncommitter A <a@example.org> {10**9 + time} +0000\ndata 0\n"
            f'M 644 inline {path}\ndata <<END\n{number}: slow("mpi")\nEND\n'
            for number, (time, path) in enumerate(old + new)
        )
        git("fast-import", text=stream)
        git("reset", "--hard")

    return make


@pytest.mark.parametrize(
    ("path", "groups"),
    [
        ("docs/api.md", []),
        ("bpscompress/mxnet/_trainer.py", ["gluon"]),
        ("csrc/topk.h", ["emulation", "arm", "fuzz", "packaging"]),
        ("tests/test_with_an_mpi_test.py", ["mpi"]),
        ("tests/jobs.py", [*GROUPS]),
        ("pyproject.toml", [*GROUPS]),
    ],
)
def test_ci_runs_the_groups_whose_sources_were_touched_and_names_the_file(history, path, groups):
    history([path, "README.md"])
    reasons = choose(None)
    assert [*reasons] == groups
    assert all(path in reason for reason in reasons.values())


@pytest.mark.parametrize(
    ("later", "seconds_apart", "groups"),
    [(COMMITS - 1, SECONDS, ["fuzz"]), (COMMITS, SECONDS, []), (3 * COMMITS, 60, ["fuzz"])],
)
def test_a_commit_counts_until_it_is_both_far_back_and_old(history, later, seconds_apart, groups):
    history(["fuzz/run.py"] + ["README.md"] * later, seconds_apart)
    assert [*choose(None)] == groups


def test_a_base_replaces_the_guess_and_an_unknown_one_runs_everything(history):
    history(["fuzz/run.py", "tests/gluon/conftest.py"])
    assert ([*choose("HEAD~")], [*choose("HEAD")]) == (["gluon"], [])
    assert [*choose("nope")] == [*GROUPS]


def test_a_file_that_was_moved_away_counts_for_the_group_that_it_left(history):
    history(["fuzz/run.py"])
    git("mv", "fuzz/run.py", "elsewhere.py")
    git("-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-m", "Move")
    assert [*choose("HEAD~")] == ["fuzz"]


def test_everything_runs_where_the_history_is_shallow_anothers_or_missing(history, tmp_path):
    history(["docs/api.md"])
    git("clone", "--depth=5", tmp_path.as_uri(), "shallow")
    os.chdir("shallow")
    assert [*choose(None)] == [*GROUPS]
    shutil.rmtree(".git")
    assert [*choose(None)] == [*GROUPS]
    shutil.rmtree(tmp_path / ".git")
    assert [*choose(None)] == [*GROUPS]


def test_the_choice_is_printed_for_pytest_and_explained_for_people(history, capsys, monkeypatch):
    history(["fuzz/run.py", "tests/gluon/conftest.py"])
    monkeypatch.delenv("CI_BASE", raising=False)
    slow_groups.main()
    printed, explained = capsys.readouterr()
    assert printed == "fuzz,gluon\n"
    assert re.search("fuzz runs.*fuzz/run.py", explained)
    assert re.search("keras.*left out", explained)


def test_the_table_names_only_what_exists_and_leaves_out_no_module():
    sources = {*SHARED, *(source for group in GROUPS.values() for source in group)}
    assert [source for source in sources if not any(ROOT.glob(source))] == []
    modules = [str(path.relative_to(ROOT)) for path in ROOT.glob("bpscompress/**/*.py")]
    assert [path for path in modules if not any(affects(path, group) for group in GROUPS)] == []


def test_no_two_test_files_share_a_name():
    """Workers import a test's module by its bare name."""
    names = [path.name for path in TESTS.rglob("test_*.py")]
    assert len(names) == len(set(names))
