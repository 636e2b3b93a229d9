"""Tables as databases, scripts and shells write them give the clean table's result, or an error."""

import csv
import io

import pytest

from echodraft.tools.logs.generated import generated
from echodraft.tools.logs.reader import Reader
from echodraft.tools.logs.report import LogError
from tests.rigs.commands import write_lines


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        reader = Reader([tmp_path / name])
        pairs = list(reader.read(lambda exchange: generated(exchange, reader.report)))
        read.notes = " ".join(reader.report.notes)
        return pairs

    return read


def table(*rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("column", ["response", "completion"])
@pytest.mark.parametrize(
    "cell",
    [
        "{'id': 'msg_1', 'content': [{'type': 'text', 'text': 'Yes'}], 'usage': None}",
        "{'text': \"It's lit\"}",
        "[{'generated_text': 'Yes'}]",
        "[TextBlock(citations=None, text='Yes', type='text')]",
        "[ThinkingBlock(thinking='Hm\nso'), TextBlock(text='Yes')]",
        "ChatCompletionMessage(content='Yes', refusal=None, role='assistant')",
        "[CompletionOutput(index=0, text='Yes')]",
        "content='Yes' additional_kwargs={} response_metadata={}",
        "<openai.Stream object at 0x7f00>",
        "<Response [200]>",
        "[object Object]",
        "b'Yes'",
    ],
)
def test_a_printed_object_is_no_answer(read, column, cell):
    with pytest.raises(LogError, match="line 2: the answer is a printed object"):
        read(table(("prompt", column), ("Lit?", cell)))


@pytest.mark.parametrize(
    "cell",
    ["[look(at='lamp')]", "Point(x=1)", "Result(ok=1) is the value", "{'lamp': 1}", "['a', 'b']"],
)
def test_a_model_may_write_python(read, cell):
    assert read(table(("prompt", "completion"), ("Lit?", cell))) == [("Lit?", cell)]
    assert ("Python dict or list" in read.notes) == (cell[1] == "'")


def test_printed_objects_elsewhere(read, tmp_path):
    with pytest.raises(LogError, match="a printed object"):
        read(table(("prompt", "response"), ("Lit?", "{'lamp': 1}")))
    for prompt in "[HumanMessage(content='Lit?')]", "{'messages': [{'role': 'user'}]}":
        with pytest.raises(LogError, match="the prompt holds messages"):
            read(table(("prompt", "response"), (prompt, "Yes")))
    message = {"role": "assistant", "content": "[TextBlock(text='Yes')]"}
    with pytest.raises(LogError, match="a printed object"):
        read(write_lines(tmp_path / "log", [{"messages": [message]}]).read_text(), "log")


@pytest.mark.parametrize("rows", ['a\t"One\nb\tTwo\nc\tSix feet 2"\n', '"a\tOne\n\nb"\tTwo\n'])
def test_a_quote_that_swallows_rows(read, rows):
    with pytest.raises(LogError, match="line 2: a quote opens a cell"):
        read(f"prompt\tcompletion\n{rows}", "a.tsv")
    read(f"prompt\tcompletion\n{rows}".replace("\t", ","))
    assert "is a quote not escaped?" in read.notes


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("cell", ["def f():\n\treturn 1", "Dear Sam\nYes, it is", "a\tb\nc\td"])
def test_a_cell_may_have_lines(read, delimiter, cell):
    assert read(table(("prompt", "completion"), ("a", cell), delimiter=delimiter)) == [("a", cell)]
    assert not read.notes


@pytest.mark.parametrize("null", ["NULL", "\\N", "None", "nan", "NA", "#N/A"])
def test_a_null_cell_is_empty(read, null):
    assert read(f"prompt,completion\na,{null}\n{null},{null}\nb,Yes\n") == [("b", "Yes")]
    assert f"Cells that say {null}, taken as empty: 3." in read.notes
    with pytest.raises(LogError, match='line 2: "prompt" is empty'):
        read(f"prompt,completion\n{null},Yes\n")


@pytest.mark.parametrize(
    "second",
    ["prompt,completion\nb,No", '\ufeff"Prompt","Completion"\nb,No', "completion,prompt\nNo,b"],
)
def test_tables_that_were_joined(read, second):
    assert read(f"prompt,completion\nprompt,Yes\n{second}") == [("prompt", "Yes"), ("b", "No")]
