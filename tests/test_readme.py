import re
import sys

from milepost import ExperimentRun, RemoteCheckpointRecorder
from tests.rig import forking
from tests.rig.process import ROOT


def test_the_example_trains_and_leaves_what_it_says(service):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert forking.run([sys.executable, "-c", example], forking.TORCH).stderr == ""
    with ExperimentRun("demo/linear", mode="read") as run:
        assert [entry.step for entry in RemoteCheckpointRecorder(run).entries()] == [300, 400, 500]
        assert (run.analyze().num_steps, run.analyze().passes()) == (500, True)


def links_of(page):
    found = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere():
    links = [link for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) for link in links_of(page)]
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/*.md")) - {path for path, _ in links_of(index)} == {index}
