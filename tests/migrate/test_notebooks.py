"""Notebooks: only the source of a ported cell changes."""

import json
import subprocess
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.once

PATH = Path("saliency.ipynb")
UNTOUCHED = "%%bash\necho tf.py_func(\n"
BEFORE = [
    "# Notes on tf.py_func, é",
    "%matplotlib inline\n!pip install a \\\n   b's\npip install c\nimport tensorflow as tf",
    UNTOUCHED,
    "g = tf.get_default_graph()",
    '%%time\nwith g.gradient_override_map({"Relu": "G"}):\n    !echo "(\n    y = (x\n% 2)\n    files = !ls\n'
    "tf.identity?\n%timeit tf.py_func(f, [], [])\n# the end",
]
AFTER = [
    BEFORE[0],
    BEFORE[1] + "\nimport tfgrad2",
    UNTOUCHED,
    "",
    BEFORE[4].replace("g.gradient", "tfgrad2.compat.gradient"),
]


def notebook(sources, split=True):
    output = {"output_type": "stream", "name": "stdout", "text": ["g.gradient_override_map é\n"]}
    cells = [
        {"cell_type": "code", "metadata": {"source": 1e-5}, "outputs": [output]}
        if i
        else {"cell_type": "markdown"}
        for i in range(len(sources))
    ]
    for cell, source in zip(cells, sources):
        cell["source"] = source.splitlines(keepends=True) if split else source
    return {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 2}


FORMS = {
    "jupyter": lambda sources: json.dumps(notebook(sources), indent=1, ensure_ascii=False) + "\n",
    "colab": lambda sources: json.dumps(notebook(sources), indent=2),
    "one line": lambda sources: json.dumps(notebook(sources, split=False), separators=(",", ":")),
    "crlf": lambda sources: "\ufeff" + json.dumps(notebook(sources), indent=1).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_magics_outputs_and_layout_stay(command, form):
    PATH.write_bytes(form(BEFORE).encode())
    subprocess.run(["git", "apply"], input=command("migrate", ".").stdout, check=True)
    assert PATH.read_bytes().decode() == form(AFTER)
    again = command("migrate", ".")
    assert (again.status, again.out) == (0, "")


def test_findings_name_the_cell(command):
    PATH.write_text(json.dumps(notebook(BEFORE)))
    assert command("check", ".").out.startswith("saliency.ipynb:2:6: TG001 (cell 5) A tape")
    assert json.loads(command("check", "--format=json", ".").out)[0]["cell"] == 5
    assert "title=TG001::TG001 Line 2 (cell 5)" in command("check", "--format=github", ".").out


def test_a_variable_that_a_magic_reads_stays(command):
    PATH.write_text(json.dumps(notebook([*BEFORE, "%time print(g)"])))
    command("migrate", "--write", ".")
    assert json.loads(PATH.read_text())["cells"][3]["source"] == ["g = tf.compat.v1.get_default_graph()"]


def test_the_import_does_not_come_before_a_cell_magic(command):
    PATH.write_text(json.dumps(notebook(["", "%%time\ny = tf.py_func(f, [], [])"])))
    command("migrate", "--write", ".")
    source = "".join(json.loads(PATH.read_text())["cells"][1]["source"])
    assert source == "%%time\nimport tfgrad2\ny = tfgrad2.compat.py_func(f, [], [])"


def test_a_cell_that_is_indented_as_a_whole(command):
    PATH.write_text(json.dumps(notebook(["", "\n  import tensorflow as tf\n  tf.py_func(f, [], [])"])))
    assert command("migrate", "--write", ".").status == 0
    source = "".join(json.loads(PATH.read_text())["cells"][1]["source"])
    assert source == "\n  import tensorflow as tf\n  import tfgrad2\n  tfgrad2.compat.py_func(f, [], [])"


@pytest.mark.parametrize(
    "cell",
    [
        " # A comment\nimport tensorflow as tf\nif x:\n    tf.py_func(f, [], [])",
        "    # A comment\nimport tensorflow as tf\nif x:\n    tf.py_func(f, [], [])",
        " import tensorflow as tf\ntf.py_func(f, [], [])",
        "  import tensorflow as tf\n# A comment\n  tf.py_func(f, [], [])",
    ],
)
def test_a_cell_whose_first_line_is_out_of_step_comes_out_as_every_ipython_reads_it(command, cell):
    PATH.write_text(json.dumps(notebook(["", cell])))
    assert command("migrate", "--write", ".").status == 0
    assert "\nimport tfgrad2\n" in sources()[1]
    assert "tfgrad2.compat.py_func(" in sources()[1]
    compile(textwrap.dedent(sources()[1]), "<cell>", "exec")


def test_an_old_notebook_with_worksheets(command):
    cell = {"cell_type": "code", "input": ["import tensorflow as tf\n", "tf.py_func(f, [], [])"]}
    PATH.write_text(json.dumps({"worksheets": [{"cells": [cell]}], "nbformat": 3}))
    assert command("check", ".").out.startswith("saliency.ipynb:2:1: TG003 (cell 1)")


def sources():
    return ["".join(cell["source"]) for cell in json.loads(PATH.read_text())["cells"]]


@pytest.mark.parametrize(
    "cell", ["x = 1\nprint x", "%%capture\n%%bash\necho a b", ">>> a = 1", "if x:", "'''"]
)
def test_a_cell_that_does_not_parse_leaves_the_others_to_be_ported(command, cell):
    PATH.write_text(json.dumps(notebook([*BEFORE[:3], cell, *BEFORE[3:]])))
    assert [(f["code"], f["cell"]) for f in json.loads(command("check", "--format=json", PATH).out)] == [
        ("TG001", 6)
    ]
    assert command("migrate", "--write", PATH).status == 0
    assert sources() == [*AFTER[:3], cell, *AFTER[3:]]


def test_such_a_cell_is_named_if_it_mentions_an_idiom_and_keeps_its_variables(command):
    cell = "y = tf.py_func(f, [], [])\nprint g"
    PATH.write_text(json.dumps(notebook([*BEFORE, cell])))
    result = command("migrate", "--write", ".")
    assert result.status == 2
    assert result.err.startswith("saliency.ipynb:2:")
    assert "TG000 (cell 6) This looks like Python 2" in result.err
    assert "it mentions py_func" in result.err
    assert "0 notes to read, 0 left to port by hand. 1 cell could not be processed." in result.err
    assert sources()[3:] == ["g = tf.compat.v1.get_default_graph()", AFTER[4], cell]


@pytest.mark.parametrize("line", ["d['a'] = !ls", "x[0]?", "env A=1", "a, b = %who_ls", ",f a b"])
def test_unusual_ipython_beside_an_idiom(command, line):
    PATH.write_text(json.dumps(notebook(["", f"import tensorflow as tf\n{line}\ntf.py_func(f, [], [])"])))
    assert command("migrate", "--write", ".").status == 0
    assert (
        sources()[1] == f"import tensorflow as tf\nimport tfgrad2\n{line}\ntfgrad2.compat.py_func(f, [], [])"
    )


def test_an_idiom_inside_a_magic_is_named(command):
    PATH.write_text(json.dumps(notebook(BEFORE)))
    assert command("check", ".").err.splitlines()[:2] == [
        "Not read: saliency.ipynb: cell 3 mentions py_func under a cell magic.",
        "Not read: saliency.ipynb: cell 5 mentions py_func in a line magic.",
    ]


@pytest.mark.parametrize("metadata", [{"kernelspec": {"language": "R"}}, {"language_info": {"name": "R"}}])
def test_a_notebook_in_another_language_is_passed_over(command, metadata):
    PATH.write_text(json.dumps({**notebook(["", "y <- tf$py_func(f)"]), "metadata": metadata}))
    assert command("check", PATH).status == 0


@pytest.mark.parametrize(
    ("content", "report"),
    [
        ('{"cells": [tf.py_func', "not JSON"),
        ('["tf.py_func"]', "not a notebook"),
        ('{"cells": "tf.py_func"}', "not a notebook"),
    ],
)
def test_a_broken_notebook_is_untouched(command, content, report):
    PATH.write_text(content)
    result = command("migrate", "--write", ".")
    assert result.status == 2
    assert report in result.err
    assert PATH.read_text() == content
