"""Jobs on a tiny model: their results, and resuming them."""

import json
import shutil
import signal
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest
import tiny

from kp import LLM, KpError, SamplingParams
from kp.batch.job import open_job
from kp.batch.ledger import Ledger
from kp.batch.rows import Settings
from kp.cli.app import run
from kp.errors import WorkerError

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
SETTINGS = Settings("tiny", None, False, None, PARAMS)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("batch") / "model")
    tiny.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, max_context=128) as llm:
        yield llm


class Files:
    """An input and its results."""

    def __init__(self, folder, llm):
        self.source, self.target, self.llm = folder / "in.jsonl", folder / "out.jsonl", llm

    def write(self, *rows):
        self.source.write_text(
            "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
        )

    def open(self, settings=SETTINGS, mix=False):
        self.notes = []
        return open_job(self.source, None, self.target, settings, mix, self.notes.append)

    def run(self, *options):
        """Returns how many rows this run answered."""
        with self.open(*options) as job:
            job.run(self.llm)
        return job.progress.answered

    def results(self):
        results = [json.loads(line) for line in self.target.read_text().splitlines()]
        by_id = {result["id"]: result for result in results}
        assert len(by_id) == len(results)
        return by_id

    def refused(self, cause, *options):
        before = self.target.read_bytes()
        with pytest.raises(KpError, match=cause):
            self.run(*options)
        assert self.target.read_bytes() == before


@pytest.fixture
def files(tmp_path, llm):
    return Files(tmp_path, llm)


def user(text):
    return [{"role": "user", "content": text}]


def test_results_are_the_librarys_and_bad_rows_fail_alone(files, llm):
    files.write(
        {"id": "chat", "prompt": "Hello", "label": "x"},
        {"id": 7, "messages": user("Hi"), "temperature": 1, "seed": 3, "logprobs": 1},
        {"id": "tokens", "prompt": [5, 6, 7], "max_tokens": 2},
        {"id": "long", "prompt": "x" * 200},
        "{broken",
    )
    assert files.run() == 3

    results = files.results()
    expected = {
        "chat": llm.chat(user("Hello"), PARAMS),
        7: llm.chat(user("Hi"), replace(PARAMS, temperature=1, seed=3, logprobs=1)),
        "tokens": llm.generate([[5, 6, 7]], replace(PARAMS, max_tokens=2))[0],
    }
    for name, completion in expected.items():
        assert (results[name]["text"], results[name]["finish_reason"]) == (completion.text, "length")
        assert results[name]["usage"]["total_tokens"] == completion.usage.total_tokens
    assert [step["logprob"] for step in results[7]["logprobs"]] == [s.logprob for s in expected[7].logprobs]
    assert results["long"]["error"]["line"] == 4 and "128" in results["long"]["error"]["message"]
    assert results["row-5"]["error"]["message"].startswith("line 5: the line is not JSON")
    notes = "\n".join(files.notes)
    assert "not used: label" in notes and "kp: line 4" in notes and "5 of 5 done | 2 failed" in notes


def test_openai_rows_give_what_its_client_reads(files, llm):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    bodies = {
        "chat/completions": {"model": "m", "messages": user("Hello"), "n": 2, "max_completion_tokens": 3},
        "completions": {"model": "m", "prompt": "Once"},
        "responses": {"model": "m", "input": "Hello"},
        "embeddings": {"model": "m", "input": "Hello"},
    }
    files.write(
        *({"custom_id": u, "method": "POST", "url": f"/v1/{u}", "body": b} for u, b in bodies.items())
    )
    files.run()

    chat, raw, responses, refused = map(files.results().get, bodies)
    expected = llm.chat(user("Hello"), replace(PARAMS, max_tokens=3)).text
    choices = ChatCompletion.model_validate(chat["response"]["body"]).choices
    assert [choice.message.content for choice in choices] == [expected] * 2 and chat["text"] == expected
    assert (chat["custom_id"], chat["response"]["status_code"], chat["error"]) == (chat["id"], 200, None)
    (choice,) = Completion.model_validate(raw["response"]["body"]).choices
    assert choice.text == raw["text"] == llm.generate("Once", PARAMS)[0].text
    assert responses["text"] == llm.chat(user("Hello"), PARAMS).text
    assert (refused["custom_id"], refused["response"]) == ("embeddings", None)
    assert "/v1/embeddings" in refused["error"]["message"]


def test_a_file_cut_anywhere_keeps_its_whole_lines_and_nothing_else(files):
    files.write({"prompt": "a"}, {"prompt": "b"})
    files.run()
    whole, expected = files.target.read_bytes(), files.results()
    end = whole.index(b"\n")
    for size in (*range(25), *range(25, len(whole), 17), *range(end - 1, end + 25), len(whole) - 1):
        files.target.write_bytes(whole[:size])
        with files.open() as job:
            assert job.progress.done == whole[:size].count(b"\n")
        assert files.target.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]
    files.target.write_bytes(whole[:-9] + bytes(20))
    assert files.run() == 1 and files.results() == expected
    assert files.run() == 0


def test_mended_and_added_rows_run_and_the_rest_stay(files):
    files.write({"prompt": "a"}, "{broken", {"prompt": "c"})
    files.target.symlink_to(real := files.target.with_name("real"))
    assert files.run() == 2
    real.chmod(0o600)
    with files.open() as job:  # which has put a new file in the old one's place, and must hold that
        files.refused("another kp is writing")
    assert not job.unfinished and "error" in files.results()[2]

    files.write({"prompt": "a"}, "", {"prompt": "b"}, {"note": "new", "prompt": "c"}, {"prompt": "d"})
    assert files.run() == 2
    assert {name for name, result in files.results().items() if "text" in result} == {1, 2, 3, 4}
    assert files.target.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert {path.name for path in real.parent.iterdir()} == {"in.jsonl", "out.jsonl", "real"}


def test_a_changed_job_never_keeps_old_answers_silently(files):
    files.write({"prompt": "a"}, {"prompt": "b"})
    files.run()
    for rows, cause in [
        (({"prompt": "a"}, {"prompt": "B"}), "line 2 of the input, with the id 2, has changed"),
        (({"prompt": "a", "seed": 1}, {"prompt": "b"}), "line 1 of the input"),
        (({"prompt": "a"},), "the id 2 is not in the input"),
    ]:
        files.write(*rows)
        files.refused(cause)
    files.write({"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"})
    for change in ({"model": "other"}, {"raw": True}, {"system": "x"}, {"params": replace(PARAMS, seed=1)}):
        files.refused("--mix-settings", replace(SETTINGS, **change))
    assert files.run(replace(SETTINGS, system="x"), True) == 1


def test_results_of_version_1_resume(files):
    files.write({"id": "a", "prompt": "Hello"})
    stamp = {"version": 1, "row": "dfc5d8a8b6761a1f", "settings": "5d7481e89dc97763"}
    files.target.write_text(json.dumps({"kp": stamp, "id": "a", "text": ""}) + "\n")
    assert files.run() == 0


def test_other_files_are_never_written(files):
    files.write({"prompt": "a"})
    files.run()
    result = files.target.read_text()
    for content, cause in [
        ("My notes\n", "does not hold kp's results"),
        ('{"id": 1, "text": "with no newline"}', "does not hold kp's results"),
        ("\0" * 9, "does not hold kp's results"),
        (f"{result}oops\n", "line 2: this is not a result"),
        (result * 2, "further up"),
        (result.replace('"version": 1', '"version": 2'), "version 2; upgrade"),
    ]:
        files.target.write_text(content)
        files.refused(cause)
    files.target.unlink()
    files.target.hardlink_to(files.source)
    files.refused("--output is the input")


def test_a_dead_engine_is_no_fault_of_the_rows(files, folder, llm):
    files.write(*({"prompt": str(number)} for number in range(5)))
    with LLM(folder, threads=1) as files.llm, pytest.raises(WorkerError):
        files.llm.host.group.kill()
        files.run()
    assert files.results() == {}
    files.llm = llm
    assert files.run() == 5


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text(("x" * 10_000 + "\n") * 300)
    tracemalloc.start()
    with closing(Ledger()) as ledger:
        ledger.load(path, None, SETTINGS)
        assert sum(1 for _ in ledger.pending()) == 300
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input", "absent.txt"], "cannot read absent.txt"),
        (["--input", "/dev/null"], "is empty"),
        (["--input", __file__, "--output", "absent/out.jsonl"], "cannot write absent/out.jsonl"),
        (["--input", __file__, "Hello"], "both a PROMPT and --input"),
        (["--output", "out.jsonl", "Hello"], "add --input"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_for(flags, cause, capfd):
    assert run(["generate", "./absent", *flags]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_results_go_to_stdout_and_a_failed_row_shows_in_the_status(folder, llm, tmp_path, capfd):
    path = tmp_path / "in.csv"
    path.write_text("id;prompt\na;Hello\nb;\n")
    flags = ["--threads", "1", "--max-tokens", "4", "--temperature", "0", "--ignore-eos", "--system", "Hm."]
    assert run(["generate", str(folder), "--input", str(path), *flags]) == 3
    failed, answered = map(json.loads, capfd.readouterr().out.splitlines())
    assert (failed["id"], failed["error"]["line"]) == ("b", 3)
    assert answered["text"] == llm.chat([{"role": "system", "content": "Hm."}, *user("Hello")], PARAMS).text


def test_ten_thousand_prompts_killed_twice_give_each_result_once(files, folder, llm, python):
    prompts = [str(number) for number in range(10_000)]
    source = files.source.with_suffix(".txt")
    source.write_text("\n".join(prompts))
    flags = ["--raw", "--threads", 1, "--max-tokens", 2, "--temperature", 0, "--ignore-eos"]
    command = ["-m", "kp", "generate", folder, "--input", source, "--output", files.target, *flags]
    kept = b""
    for _ in range(2):
        process = python(*command)
        while not files.target.exists() or files.target.stat().st_size < len(kept) + 300_000:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        written = files.target.read_bytes()
        assert written.startswith(kept) and written.count(b"\n") < len(prompts)
        kept = written[: written.rindex(b"\n") + 1]

    process = python(*command)
    expected = llm.generate(prompts[::10], replace(PARAMS, max_tokens=2))
    output, notes = process.communicate()

    assert (process.returncode, output) == (0, "") and "10,000 of 10,000 done" in notes
    assert files.target.read_bytes().startswith(kept)
    results = files.results()
    assert sorted(results) == list(range(1, 10_001))
    assert [results[number]["text"] for number in range(1, 10_001, 10)] == [one.text for one in expected]
