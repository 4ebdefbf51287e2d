"""The manual's links lead somewhere, and its first scripts run as they are printed."""

import os
import re
import shlex
from pathlib import Path

import pytest

from jobs import BIN, ROOT, free_port

README, FIRST_PAGE = ROOT / "README.md", ROOT / "docs/getting-started.md"
GLUON_PAGE, GROUPS_PAGE = ROOT / "docs/gluon.md", ROOT / "docs/groups.md"
ALGORITHM_PAGE = ROOT / "docs/adding-an-algorithm.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, start):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub makes from the headings, where a repeated one gets a number."""
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    return {
        f"{name}-{earlier}" if (earlier := names[:index].count(name)) else name
        for index, name in enumerate(names)
    }


def links(page):
    """Each relative link, with the file that it leads to and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path if path else page).resolve(), anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def run_first_script(jobs, page):
    (jobs.cwd / "train.py").write_text(blocks(page, "python")[0])
    done = jobs.call(commands(page, "bpscompress run -n 2 ")[0], PATH=PATH)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr + done.stdout


def figures(pattern, output):
    return [float(each) for each in re.findall(pattern.format(r"(\d[\d.]*)"), output)]


def assert_matches_the_first_page(output):
    (printed,) = blocks(FIRST_PAGE, "text")
    # Another processor rounds differently, and 300 steps of training enlarge that.
    assert figures("loss {}", output) == pytest.approx(figures("loss {}", printed), 0.1, 0.002)
    assert sorted(figures("{} times", output)) == pytest.approx(figures("{} times", printed), 0.03)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_counts_as_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# DDP's `hook`\n```sh\n# comment\n```\n"
        "[a](#ddps-hook) [b](page.md#comment) [c](gone.md) [d](https://example.org) `e[0](f)`\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_every_page_can_be_reached_from_the_readme():
    reached: set[Path] = set()
    found = {README.resolve()}
    while found:
        reached |= found
        found = {to for page in found for _, to, _ in links(page) if to.suffix == ".md"} - reached
    assert [page.name for page in PAGES if page.resolve() not in reached] == []


def test_the_readme_has_a_script_and_a_command_that_are_tested_below():
    assert blocks(README, "python") == blocks(ROOT / "docs/local-steps.md", "python")[:1]
    assert commands(README, "bpscompress run") == commands(FIRST_PAGE, "bpscompress run")


def test_the_first_pages_script_prints_what_the_page_shows(jobs):
    def wording(text):
        text = re.sub(r"\d+\.\d+|(avx2|neon|portable) kernels", "", text)
        return set(text.splitlines())

    output = run_first_script(jobs, FIRST_PAGE)

    assert wording(blocks(FIRST_PAGE, "text")[0]) <= wording(output)
    assert_matches_the_first_page(output)


@pytest.mark.slow("pytorch")
def test_the_first_pages_commands_for_two_hosts_give_the_same_result(jobs, cluster):
    (jobs.cwd / "train.py").write_text(blocks(FIRST_PAGE, "python")[0])
    on_loopback = {"10.0.0.1": "127.0.0.1", "29500": str(free_port())}
    cluster.variables = {"PATH": PATH, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}

    hosts = [
        cluster.start([on_loopback.get(word, word) for word in command])
        for command in commands(FIRST_PAGE, "torchrun")
    ]

    statuses, outputs = zip(*(host.ended() for host in hosts), strict=True)
    assert statuses == (0, 0)
    assert_matches_the_first_page("".join(outputs))


def test_the_scripts_about_groups_print_what_they_promise(jobs):
    groups, as_object, _ = blocks(GROUPS_PAGE, "python")
    (jobs.cwd / "groups.py").write_text(as_object)
    printed = jobs.call([BIN / "python", "groups.py"]).stdout
    assert printed == "0 [1. 1. 1.]\n"

    (jobs.cwd / "groups.py").write_text(groups)
    done = jobs.call(["bpscompress", "run", "-n", "4", "--", "python", "groups.py"], PATH=PATH)
    assert sorted(re.findall(r"worker \d is .*", done.stdout)) == [
        f"worker {rank} is number {rank // 2} of 2 and got {1 + rank % 2}.0" for rank in range(4)
    ]


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize(("algorithm", "ratio"), [("Elastic", 7.5), ("Signs", 1)])
def test_the_examples_of_new_algorithms_train(jobs, algorithm, ratio):
    module, script, signs = blocks(ALGORITHM_PAGE, "python")
    (jobs.cwd / "elastic.py").write_text(module + signs)
    script = script.replace("import Elastic", "import Elastic, Signs")
    if algorithm == "Signs":
        script = script.replace("partial(Elastic, pull=0.1)", "Signs")
    # This puts the module into the package, as the page says, without touching the checkout.
    extend = "import bpscompress.algorithms\nbpscompress.algorithms.__path__.append('.')\n"
    (jobs.cwd / "train.py").write_text(extend + script)

    done = jobs.call(["bpscompress", "run", "-n", "2", "--", "python", "train.py"], PATH=PATH)

    assert [loss < 0.2 for loss in figures("loss {}", done.stdout)] == [True, True], done.stderr
    assert figures("{} times fewer", done.stdout) == pytest.approx([ratio] * 2, 0.07)


@pytest.mark.slow("pytorch")
def test_the_script_with_local_steps_trains_and_each_recipe_is_accepted(jobs):
    script, *_, recipes, _, _ = blocks(ROOT / "docs/local-steps.md", "python")
    (jobs.cwd / "train.py").write_text(script + recipes)

    done = jobs.call(["bpscompress", "run", "-n", "2", "--", "python", "train.py"], PATH=PATH)

    assert done.returncode == 0, done.stderr
    assert [loss < 0.1 for loss in figures("loss {}", done.stdout)] == [True, True]
    assert [ratio > 45 for ratio in figures("{} times fewer", done.stdout)] == [True, True]


@pytest.mark.slow("pytorch")
def test_the_commands_for_two_sites_train_with_local_steps_and_with_gradients(jobs, cluster):
    page, port = ROOT / "docs/sites.md", str(free_port())
    cluster.variables = {"PATH": PATH, "OMP_NUM_THREADS": 1}
    here = {"9000": port, "203.0.113.7:9000": f"127.0.0.1:{port}"}
    serve, join = (commands(page, f"bpscompress {each} ")[0] for each in ("serve", "join"))
    for script in (blocks(README, "python")[0], blocks(page, "python")[-1]):
        (jobs.cwd / "train.py").write_text(script)

        roles = [cluster.start([here.get(x, x) for x in each]) for each in (serve, join, join)]

        statuses, outputs = zip(*(each.ended() for each in roles), strict=True)
        assert statuses == (0, 0, 0)
        assert [loss < 0.1 for loss in figures("loss {}", "".join(outputs))] == [True, True]


@pytest.mark.slow("pytorch")
def test_the_script_with_horovods_calls_runs(jobs):
    (jobs.cwd / "calls.py").write_text(blocks(ROOT / "docs/horovod.md", "python")[0])

    done = jobs.call(["bpscompress", "run", "-n", "3", "--", "python", "calls.py"], PATH=PATH)

    assert [done.stdout.count(x) for x in ("largest 2", "from each [0, 1, 2]")] == [2, 3]


@pytest.mark.slow("pytorch")
def test_the_sharded_script_trains(jobs):
    page = ROOT / "docs/sharding.md"
    (jobs.cwd / "train.py").write_text(blocks(page, "python")[0])
    (command,) = commands(page, "torchrun")
    command[1:2] = "--master-addr", "127.0.0.1", "--master-port", str(free_port())

    done = jobs.call(command, PATH=PATH, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)

    assert done.returncode == 0, done.stderr
    assert [loss < 0.1 for loss in figures("loss {}", done.stdout)] == [True] * 4
    assert [ratio > 45 for ratio in figures("{} times fewer", done.stdout)] == [True] * 4


@pytest.mark.slow("gluon")
def test_the_gluon_pages_script_trains(jobs):
    output = run_first_script(jobs, GLUON_PAGE)

    assert [loss < 0.1 for loss in figures("loss {}", output)] == [True, True]
    assert [ratio > 20 for ratio in figures("{} times fewer bytes", output)] == [True, True]
