import json
import math
import random

import pytest

from milepost import InvalidRequest
from milepost_core.analysis.points import FIELDS, to_dicts
from milepost_core.analysis.reading import read_steps

EXPECTED = [
    {"step": 1, "grad_norm": 0.5, "grad_norm_clipped": None, "loss": 2.25},
    {"step": 1000, "grad_norm": "NaN", "grad_norm_clipped": None, "loss": None},
]
RECORDS = [{"step": 1, "grad_norm": 0.5, "loss": 2.25}, {"step": 1000, "grad_norm": math.nan, "loss": None}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TABLE = "step,grad_norm,loss\n1,0.5,2.25\n1000,nan,\n"


def read(data):
    points, warnings = read_steps(data.encode() if isinstance(data, str) else data)
    return list(to_dicts(points, FIELDS)), warnings


FORMS = {
    "array": json.dumps(RECORDS),
    "indented and out of order": json.dumps(RECORDS[::-1], indent=2),
    "a page": json.dumps({"items": EXPECTED, "next": None}),
    "lines": LINES,
    "lines run together by curl -d": LINES.replace("\n", ""),
    "bom, crlf, blanks": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "utf-16": LINES.encode("utf-16"),
    "repeated": LINES * 2,
    "other names, extras": LINES.replace('"grad_norm"', '"lr": {"step": [1]}, "GradNorm"').replace(
        'step": 1,', 'Step": 1.0,'
    ),
    "table": TABLE,
    "table as typed": (
        b"My run\n\n Step , Grad Norm,LOSS,note\n# warm-up\n1, 0.5, 2.25,caf\xe9\n,,,\n1e3,NaN,N/A\n"
    ),
    "tabs, old mac": TABLE.replace(",", "\t").replace("\n", "\r"),
    "german spreadsheet": 'sep=;\n"step";"grad-norm";"loss";\n1;0,5;2,25;\n1.000;NaN;;\n',
    "thousands": TABLE.replace("1000", '"1,000"'),
    "two tables joined": TABLE * 2,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_gives_the_same_records(form):
    assert read(FORMS[form]) == (EXPECTED, [])


@pytest.mark.parametrize(
    "text", [LINES + '{"step": 1001, "grad_no', TABLE + "1001,0.", TABLE + '1001,0.5,"2']
)
def test_a_half_written_last_line_is_reported_and_left_out(text):
    assert read(text) == (
        EXPECTED,
        [f"line {text.count(chr(10)) + 1} is only half written, and was left out"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"step": 1, "grad_no\n' + LINES, "line 1: the record is not valid JSON"),
        (json.dumps(RECORDS)[:-1], "line 1: the array is never closed"),
        (LINES + '{"step": 2, "grad_norm": null}', "line 3: grad_norm is missing"),
        (LINES + '{"step": 2, "grad_norm": true}', "line 3: grad_norm must be a number, not True"),
        (LINES + '{"step": 2.5, "grad_norm": 1}', "line 3: step must be a whole number"),
        (LINES + '{"step": -1, "grad_norm": 1}', "line 3: step must be a whole number"),
        (LINES + '{"step": 1, "grad_norm": 0.6}', "line 3: step 1 is also on line 1"),
        (LINES + '{"step": 2, "grad_norm": 1, "gradNorm": 2}', "line 3: grad_norm is given twice"),
        ("[1, 2]", "line 1: each record must be an object"),
        ("[" * 100_000, "line 1: the record is not valid JSON"),
        (TABLE + "2,0,5,2,25\n", "line 4: there are 5 values under 3 headings"),
        (TABLE + "2,high,1\n", "line 4: grad_norm must be a number, not 'high'"),
        ("step;grad_norm\n1;1,234\n", "line 2: in '1,234', the mark could stand"),
        ("step;grad_norm\n1;1,5\n2;1.5\n", "line 3: line 3 has a decimal point and line 2 a decimal comma"),
        ("epoch,loss\n1,2\n", "line 1: this is neither JSON nor a table"),
        (b"\x1f\x8b\x08\x00\x00abc", "not text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(text, message):
    with pytest.raises(InvalidRequest, match=message):
        read(text)


def test_a_mangled_file_is_read_or_refused_and_never_crashes():
    chance = random.Random(0)
    for text in chance.choices([form for form in FORMS.values() if isinstance(form, str)], k=2000):
        at, junk = chance.randint(0, len(text)), chance.choices('{}[]",;.\n-e9 \\', k=chance.randint(0, 3))
        mangled = text[:at] + "".join(junk) + text[at + chance.randint(0, 3) :]
        try:
            steps = [record["step"] for record in read(mangled)[0]]
        except InvalidRequest as error:
            assert str(error).startswith("line "), mangled
        else:
            assert steps == sorted(set(steps)), mangled


def test_nothing_of_a_body_with_a_wrong_line_is_stored(service, open_run, project):
    run, path = open_run(), f"/v1/projects/{project}/runs/run/steps"
    assert service.request("POST", path, body=TABLE + "x,1,1\n").json()["detail"].startswith("line 4: step")
    assert run.steps() == []
    assert service.request("POST", path, body=LINES + "{").json() == {
        "count": 2,
        "warnings": ["line 3 is only half written, and was left out"],
    }
