"""The README's and the docs' code runs as written. A page's code runs by itself, or says what it continues."""

import contextlib
import copy
import re
import shutil
import warnings

import numpy as np
import pytest
from follow import check, follow
from helpers import ROOT

import nnxfit

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
CONTINUES = "\n\nThe code on this page continues [the first script](../README.md#the-first-script).\n\n"
FOLLOWED = ("tutorial.md", "tutorial-language-model.md", "settings.md")  # each has a test of its own


def blocks(page):
    """Each block of Python, with the output that the page shows right after it."""
    return re.findall(r"^```python\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def words(text):
    return " ".join(text.split())


def assert_sound(run):
    assert run.status in ("finished", "stopped") and run.history
    assert np.isfinite([value for row in run.history for name, value in row.items() if "loss" in name]).all()


@pytest.fixture(scope="module")
def readme_script(tmp_path_factory):
    """The variables of the README's script, the folder that it ran in, and a copy of that folder."""
    names, folder = {}, tmp_path_factory.mktemp("readme") / "project"
    folder.mkdir()
    with contextlib.chdir(folder):
        exec(blocks(README)[0][0], names)
    return names, folder, shutil.copytree(folder, folder.with_name("copy"))


@pytest.fixture
def names(readme_script, monkeypatch):
    """The variables and files as the README's script leaves them, whatever an earlier page has done to them."""
    names, folder, untouched = readme_script
    shutil.rmtree(folder)
    monkeypatch.chdir(shutil.copytree(untouched, folder))  # the script's run knows its folders by their whole paths
    return names | copy.deepcopy({name: names[name] for name in ("model", "optimizer")})


@pytest.mark.slow
def test_the_readmes_script_learns(names):
    assert np.mean(names["predict"](names["model"], names["x"][1500:] / 16).argmax(-1) == names["y"][1500:]) > 0.88
    assert_sound(names["run"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page) and page.name not in FOLLOWED], ids=lambda page: page.name
)
def test_the_code_runs_without_warnings_and_prints_what_the_page_shows(page, request, monkeypatch, capsys):
    continues = CONTINUES in page.read_text()[:200]
    names, runs, fit = request.getfixturevalue("names") if continues else {}, [], nnxfit.fit

    def recording_fit(*arguments, **options):
        runs.append(fit(*arguments, **options))
        return runs[-1]

    monkeypatch.setattr(nnxfit, "fit", recording_fit)
    if continues:
        names["fit"] = recording_fit
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for code, shown in blocks(page):
            capsys.readouterr()
            exec(compile(code, page.name, "exec"), names)
            assert words(shown) in words(capsys.readouterr().out)
    assert [str(each.message) for each in caught if str(ROOT / "nnxfit") in each.filename] == []
    for run in runs:
        assert_sound(run)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:nnxfit")
def test_the_first_tutorial_resumes_a_killed_run_exactly_and_predicts_well():
    names, _ = follow(ROOT / "docs/tutorial.md")
    assert names["resumed"].ckpt_dir.name.startswith("killed") and names["resumed"].history == names["unbroken"].history
    right = nnxfit.predict(names["model"], names["images"]).argmax(-1) == names["labels"]
    assert names["scores"]["accuracy"] == pytest.approx(right.mean()) and right.mean() > 0.95


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:nnxfit")
def test_the_second_tutorial_teaches_the_model_to_write_the_orders():
    names, _ = follow(ROOT / "docs/tutorial-language-model.md")
    assert names["right"] >= len(names["test"]) - 1


@pytest.mark.slow
def test_the_command_line_overrides_the_config_file_which_overrides_the_defaults():
    follow(ROOT / "docs/settings.md")
    assert nnxfit.load_run("checkpoints").hparams == {"lr": 0.01, "width": 256, "epochs": 5, "seed": 0}


def test_shown_output_may_differ_in_its_numbers_and_not_in_its_words_or_order():
    printed = "epoch  1/9  loss 0.5\nepoch 10/9  loss 1e-05\nFinished after 2 min\n"
    check("epoch 2/3 loss 0.25\n...\nFinished after 4.6 s\n", printed)
    for shown in ("Stopped after 4.6 s\n", "Finished after 4.6 s\nepoch 2/3 loss 0.25\n"):
        with pytest.raises(AssertionError, match="The page shows"):
            check(shown, printed)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


@each_page
def test_the_scripts_that_a_page_names_exist_and_take_its_flags(page):
    for script, flags in re.findall(r"python ((?:examples|benchmarks|tests)/\S+\.py)([^`\n]*)", page.read_text()):
        source = (ROOT / script).read_text() + (ROOT / "examples/common.py").read_text()
        assert [flag for flag in re.findall(r"--[\w-]+", flags) if f'"{flag}"' not in source] in ([], ["--help"])


def test_the_readme_lists_every_page_as_the_site_does():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+)\.md\)", README.read_text().split("## Manual")[1], re.MULTILINE)
    assert sorted([*listed, "index"]) == sorted(page.stem for page in PAGES[1:])
    assert re.findall(r"^[\w-]+$", (ROOT / "docs/index.md").read_text(), re.MULTILINE) == listed


def test_a_test_runs_every_example():
    examples = {path.stem for path in (ROOT / "examples").glob("*.py")} - {"common"}
    tests = "".join(path.read_text() for path in (ROOT / "Makefile", *(ROOT / "tests").rglob("test_*.py")))
    assert [name for name in examples if not re.search(rf'example\("{name}"|{name}\.py', tests)] == []
    assert [name for name in examples if f"/{name}.py)" not in (ROOT / "docs/examples.md").read_text()] == []


def test_the_readmes_fine_tuning_script_is_the_example():
    assert (ROOT / "examples/tune_smollm.py").read_text().split('"""\n\n', 1)[1] in README.read_text()
